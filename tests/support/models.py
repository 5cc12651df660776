"""Small ONNX models for tests, and their results by ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import topi_intel

node = helper.make_node


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def make_model(nodes, inputs, weights=None, outputs=("y",), opset=19, dtype=np.float32):
    """`inputs` maps a name to an array, or to a declared shape. The outputs' shapes are left open."""
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(np.dtype(getattr(value, "dtype", dtype))),
            getattr(value, "shape", value),
        )
        for name, value in inputs.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", declared, list(map(helper.make_empty_tensor_value_info, outputs)), tensors)
    opsets = [
        helper.make_opsetid(domain, 1 if domain else opset) for domain in sorted({"", *(n.domain for n in nodes)})
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_matches(model, feeds, tolerance=1e-4, **options):
    """Compile and run; each output must be within `tolerance` of ONNX Runtime's largest element."""
    compiled = topi_intel.compile(model, **options)
    results = compiled.run(feeds)
    for index, (result, expected) in enumerate(zip(results, reference(model, feeds), strict=True)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * largest, err_msg=f"output {index}")
        else:
            np.testing.assert_array_equal(result, expected, err_msg=f"output {index}")
    return results
