"""bfloat16 and float8: as types of a model, and bfloat16 as a precision."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax

import topi_intel
from tests.support.compiled import relax_module, stored_bytes
from tests.support.models import ints, make_model, node, normal, reference
from topi_intel.dtypes import FLOAT8S
from topi_intel.ir import constant

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def rounded(array):
    return array.astype(BFLOAT16).astype(np.float32)


def close(result, expected, tolerance):
    assert_allclose(result.astype(np.float32), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def network(dtype):
    """Convolutions, a pool, a tied embedding, a norm and attention, with values far past float16's range."""
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1] * 4, strides=[2, 2]),
        node("Mul", ["a", "scale"], ["b"]),
        node("Conv", ["b", "depthwise"], ["c"], pads=[1] * 4, group=32),
        node("MaxPool", ["c"], ["d"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Reshape", ["d", "tokens"], ["e"]),
        node("LayerNormalization", ["e", "gain"], ["f"]),
        node("Gather", ["table", "ids"], ["g"]),
        node("Add", ["f", "g"], ["h"]),
        node("Transpose", ["h"], ["k"], perm=[0, 2, 1]),
        node("MatMul", ["h", "k"], ["scores"]),
        node("Softmax", ["scores"], ["p"]),
        node("MatMul", ["p", "h"], ["o"]),
        node("Transpose", ["table"], ["head"]),
        node("MatMul", ["o", "head"], ["y"]),
    ]
    weights = dict(w=normal(32, 16, 3, 3) * 1e6, scale=normal(32, 1, 1), depthwise=normal(32, 1, 3, 3))
    weights |= dict(gain=normal(32) / 4, table=normal(512, 32) / 4)
    weights = {name: rounded(array).astype(dtype) for name, array in weights.items()}
    feeds = {"x": rounded(normal(1, 16, 16, 16)).astype(dtype), "ids": np.arange(16)[None] * 7}
    return make_model(nodes, feeds, weights | {"tokens": ints(1, 16, 32)}, opset=22), feeds


def test_a_model_in_bfloat16_keeps_its_weights_in_16_bits_and_is_saved(tmp_path):
    model, feeds = network(BFLOAT16)
    topi_intel.compile(model).save(tmp_path / "model.tpi")
    compiled = topi_intel.load(tmp_path / "model.tpi")
    (result,) = compiled.run(feeds)
    assert result.dtype == BFLOAT16
    close(result, *reference(*network(np.float32)), 2**-8)
    assert stored_bytes(compiled) < 2.2 * sum(np.prod(each.dims) for each in model.graph.initializer)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["intel/xe-hpg", "intel/xe2"])
def test_a_model_in_bfloat16_runs_on_dpas(target, intel_device):
    model, feeds = network(BFLOAT16)
    compiled = topi_intel.compile(model, target=target, device=intel_device)
    assert any("bf16_bf16_matrix_mad" in kernel.source for kernel in compiled.kernels)
    assert {kernel.workload["dtype"] for kernel in compiled.kernels if kernel.flops} == {"bfloat16"}
    close(*compiled.run(feeds), *reference(*network(np.float32)), 3e-2)


def test_as_a_precision():
    model, feeds = network(np.float32)
    compiled = topi_intel.compile(model, precision="bfloat16")
    assert {kernel.workload["dtype"] for kernel in compiled.kernels if kernel.flops} == {"bfloat16"}
    (result,) = compiled.run(feeds)
    assert result.dtype == np.float32
    close(result, *reference(model, feeds), 3e-2)


def test_casts_round_to_nearest_even_and_keep_nan():
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.array([0, 0x7FFF, 0x8000, 0xFFFF], np.uint32)
    x, nodes, expected = bits.view(np.float32), [], {}
    for name, saturate in [("bfloat16", 1), *((name, flag) for name in FLOAT8S for flag in (0, 1))]:
        to, out = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)), f"{name}{saturate}"
        nodes += [node("Cast", ["x"], [f"{out}.narrow"], to=to, saturate=saturate)]
        nodes += [node("Cast", [f"{out}.narrow"], [out], to=onnx.TensorProto.FLOAT)]
        bound = float(ml_dtypes.finfo(name).max) if saturate and name in FLOAT8S else np.inf
        with np.errstate(all="ignore"):
            expected[out] = np.clip(x, -bound, bound).astype(name).astype(np.float32)
    results = topi_intel.compile(make_model(nodes, {"x": x}, outputs=expected)).run([x])
    for result, (name, wanted) in zip(results, expected.items(), strict=True):
        assert_array_equal(result, wanted, err_msg=name)


def test_a_relax_module_in_bfloat16():
    x, w = normal(5, 32).astype(BFLOAT16), normal(32, 48).astype(BFLOAT16)

    def function(x):
        halves = relax.op.split(relax.op.matmul(x, constant(w), out_dtype="bfloat16"), 2, 1)
        return relax.op.multiply(relax.op.tanh(relax.TupleGetItem(halves, 0)), relax.TupleGetItem(halves, 1))

    compiled = topi_intel.compile(relax_module(function, x))
    first, second = np.split(x.astype(np.float32) @ w.astype(np.float32), 2, 1)
    (result,) = compiled.run([x])
    assert result.dtype == BFLOAT16 and all(each.dtype == BFLOAT16 for each in compiled.plan.constants.values())
    close(result, np.tanh(first) * second, 2**-8)


@pytest.mark.slow
def test_tuning_in_bfloat16(tmp_path):
    layer, log = topi_intel.workloads.Dense((4, 32), (16, 32), "bfloat16"), tmp_path / "log.jsonl"
    topi_intel.tune(layer, log, trials=2)
    assert "tuned" in {kernel.origin for kernel in topi_intel.compile(layer, tuning_log=log).kernels}
