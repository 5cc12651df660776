"""Small networks as ONNX Runtime's quantiser writes them."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

import topi_intel
from tests.support.models import make_model, node, normal, reference
from tests.support.quantized import operators, quantized_by_onnx_runtime

SAMPLES = [{"x": normal(1, 3, 12, 12, seed=seed)} for seed in range(4)]


def typed(model):
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def network():
    """A stem, a pool, two layers that meet in a sum, a concatenation, a depthwise layer and a classifier."""
    nodes = [
        node("Conv", ["x", "stem", "bias"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Conv", ["c", "wide", "bias"], ["d"], pads=[1] * 4),
        node("Conv", ["c", "short"], ["e"]),
        node("Add", ["d", "e"], ["f"]),
        node("Relu", ["f"], ["g"]),
        node("Conv", ["g", "depthwise"], ["h"], pads=[1] * 4, group=16),
        node("Conv", ["g", "short"], ["i"]),
        node("Concat", ["h", "i"], ["j"], axis=1),
        node("GlobalAveragePool", ["j"], ["k"]),
        node("Flatten", ["k"], ["l"]),
        node("Gemm", ["l", "last"], ["y"], transB=1),
    ]
    weights = dict(stem=normal(16, 3, 3, 3) / 5, wide=normal(16, 16, 3, 3) / 12, short=normal(16, 16, 1, 1) / 4)
    weights |= dict(bias=normal(16), depthwise=normal(16, 1, 3, 3) / 3, last=normal(10, 32))
    return typed(make_model(nodes, SAMPLES[0], weights))


def assert_close(compiled, path, feeds, steps):
    (result,), (expected,) = compiled.run(feeds), reference(path, feeds)
    np.testing.assert_allclose(result, expected, rtol=0, atol=steps * np.ptp(expected) / 255)


def test_tensors_stay_bytes_and_each_layer_is_one_kernel(tmp_path, caplog):
    path = quantized_by_onnx_runtime(network(), SAMPLES, tmp_path, per_channel=True)
    compiled = topi_intel.compile(path)
    assert_close(compiled, path, SAMPLES[0], steps=1.5)
    assert not [record for record in caplog.records if record.name == "topi_intel" and record.levelname == "WARNING"]
    kernels = [kernel for kernel in compiled.kernels if kernel.flops]
    assert [kernel.workload["operator"] for kernel in kernels] == [
        *("elementwise", "conv2d", "pool2d", "conv2d", "conv2d", "conv2d", "conv2d", "global_pool", "dense")
    ]
    assert len(compiled.kernels) <= len(kernels) + 1  # The concatenation, unless its parts can be written in place.
    assert all(re.search(r"__global char\* (restrict )?output", kernel.source) for kernel in kernels[:-1])

    compiled.save(tmp_path / "int8.tpi")
    np.testing.assert_array_equal(topi_intel.load(tmp_path / "int8.tpi").run(SAMPLES[0]), compiled.run(SAMPLES[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "precision"),
    [
        (dict(activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8), "float32"),
        (dict(activation_type=QuantType.QUInt8, quant_format=QuantFormat.QOperator), "float32"),
        (dict(extra_options=dict(ActivationSymmetric=True, AddQDQPairToWeight=True)), "float16"),
    ],
)
def test_the_quantiser_s_other_forms(options, precision, tmp_path):
    # Without VNNI, ONNX Runtime's own uint8 by int8 products saturate unless the weights leave a bit spare.
    path = quantized_by_onnx_runtime(network(), SAMPLES, tmp_path, reduce_range="quant_format" in options, **options)
    compiled = topi_intel.compile(path, precision=precision)
    assert_close(compiled, path, SAMPLES[0], steps=1.5)
    assert all("int8" in dtype for operator, dtype in operators(compiled) if operator in ("conv2d", "dense"))
    assert ("generic", "") not in operators(compiled)


@pytest.mark.slow
def test_dynamic_quantisation(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "b"], ["c"]), node("Relu", ["c"], ["y"])]
    feeds = {"x": normal(2, 3, 40)}
    model = typed(make_model(nodes, feeds, {"w": normal(40, 24), "b": normal(24)}))
    quantize_dynamic(model, tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    compiled = topi_intel.compile(tmp_path / "int8.onnx")
    assert_close(compiled, tmp_path / "int8.onnx", feeds, steps=0.01)
    assert operators(compiled)[-1] == ("dense", "uint8")


@pytest.mark.slow
def test_a_gate_that_broadcasts_reads_bytes(tmp_path):
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("GlobalAveragePool", ["a"], ["b"]),
        node("Sigmoid", ["b"], ["gate"]),
        node("Mul", ["a", "gate"], ["c"]),
        node("Transpose", ["c"], ["d"], perm=[0, 1, 3, 2]),
        node("Softmax", ["d"], ["y"], axis=1),
    ]
    weights = {"w": normal(20, 3, 1, 1)}
    path = quantized_by_onnx_runtime(typed(make_model(nodes, SAMPLES[0], weights)), SAMPLES, tmp_path)
    compiled = topi_intel.compile(path)
    assert_close(compiled, path, SAMPLES[0], steps=3)
    assert all(re.search(r"__global char\* (restrict )?output", kernel.source) for kernel in compiled.kernels[:-2])
