"""ONNX's own operator cases, through the standard backend interface.

Left out are the operators that `OPERATORS` does not name, cases of several nodes (an operator's expanded form), cases
without a float32 tensor or with another float type, a string or a sequence, training modes, and `KNOWN_DIFFERENCES`.
"""

import functools
import warnings

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests

from topi_intel import onnx_backend

pytestmark = pytest.mark.slow

OPERATORS = """
    Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Elu Erf Exp Flatten Gelu Gemm
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity LRN LeakyRelu Log MatMul MaxPool Mish Mul Neg PRelu
    Pad Pow ReduceMax ReduceMean ReduceSum Relu Reshape Selu Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Sum
    Swish Tanh Transpose Unsqueeze

    ArgMax Celu DepthToSpace Expand Gather GatherElements GatherND LpNormalization LpPool Max Mean OneHot
    GroupNormalization InstanceNormalization MeanVarianceNormalization Mod
    ReduceL2 Resize ScatterElements ScatterND Softsign SpaceToDepth Tile TopK Where

    Attention GRU LSTM NonMaxSuppression RNN RoiAlign RotaryEmbedding TensorScatter
""".split()

# It counts a window's overhang past the padding in the divisor, which ONNX Runtime and the 2-D cases do not.
KNOWN_DIFFERENCES = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


@functools.cache
def single_node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Building the expected values overflows on purpose.
        return [case for case in load_model_tests(kind="node") if len(case.model.graph.node) == 1]


def is_covered(case, operator):
    (node,), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    arrays = [*inputs, *outputs]
    return (
        node.op_type == operator
        and case.name not in KNOWN_DIFFERENCES
        and not case.name.endswith("expanded")
        and all(isinstance(array, np.ndarray | np.generic) for array in arrays)
        and any(array.dtype == np.float32 for array in arrays)
        and all(array.dtype == np.float32 or array.dtype.kind in "iub" for array in arrays)
        and not any(each.name == "training_mode" and each.i for each in node.attribute)
    )


@pytest.mark.parametrize("operator", OPERATORS)
def test_float32_cases(operator):
    cases = [case for case in single_node_cases() if is_covered(case, operator)]
    assert cases
    failures = []
    for case in cases:
        try:
            model = onnx_backend.prepare(case.model)
            for inputs, outputs in case.data_sets:
                for result, expected in zip(model.run(inputs), outputs, strict=True):
                    np.testing.assert_allclose(result, expected, case.rtol, case.atol, strict=True)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.500}")
    assert not failures, "\n".join(failures)
