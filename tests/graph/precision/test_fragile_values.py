"""Spelt-out forms that float16 alone would spoil, asked for with `precision` and written in float16."""

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.models import normal, reference

LARGE = normal(1, 4, 6, 64) * 200
KEPT = np.arange(64) < np.array([[40], [0], [64], [1], [9], [63]])
# The nodes, the inputs, and the constants. HUGE is the lowest float of the model's type.
FORMS = {
    "cosine": (
        "p = Mul(x, z) dot = ReduceSum(p, last) s = Mul(x, x) t = ReduceSum(s, last) y = Div(dot, t)",
        {"x": LARGE, "z": LARGE + normal(1, 4, 6, 64, seed=1) * 100},
    ),
    "tiny squares": ("s = Mul(x, x) m = ReduceMean(s, last) y = Sqrt(m)", {"x": LARGE * 1e-6}),
    "squares through a layer": ("s = Mul(x, x) m = MatMul(s, ones) r = Sqrt(m) y = Div(x, r)", {"x": LARGE}),
    "squares through a pool": ("s = Mul(x, x) m = AveragePool<kernel_shape=[2, 2]>(s) y = Sqrt(m)", {"x": LARGE}),
    "sum over a count": ("a = Abs(x) s = ReduceSum(a) y = Div(s, count)", {"x": LARGE}),
    "exponentials": ("e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)", {"x": LARGE / 30}),
    "positions": ("f = CastLike(n, ones) a = MatMul(f, rates) y = Cos(a)", {"n": np.arange(30001, 30009)[:, None]}),
    "counted positions": (
        "f = CastLike(kept, ones) top = Constant<value_int = 0>() c = CumSum(f, top) a = MatMul(c, rates) y = Sin(a)",
        {"kept": np.ones((5000, 1), bool)},
    ),
    "reciprocal": ("s = ReduceSumSquare(x, last) r = Reciprocal(s) p = Mul(x, r) y = Mul(p, count)", {"x": LARGE}),
    "einsum": ('s = Einsum<equation = "...i,...i->...">(x, x) y = Sqrt(s)', {"x": LARGE}),
    "masks": (
        "w = Where(kept, zero, HUGE) s = MatMul(x, eye) a = Add(s, w) y = Softmax(a)",
        {"x": np.full((6, 64), -20, np.float32), "kept": KEPT},
    ),
}


def build(form, dtype):
    body, feeds = FORMS[form]
    feeds = {name: x.astype(np.float16).astype(dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}
    floats = dict(
        ones=np.ones((64, 64)), eye=np.eye(64), count=1536, rates=[[1, 0.5]], zero=0, HUGE=np.finfo(dtype).min
    )
    constants = {name: np.array(x, dtype) for name, x in floats.items()} | {"last": np.array([-1])}
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> form () => (y) {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    for name, x in feeds.items():
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        )
    return model, feeds


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("form", FORMS)
def test_form(form, dtype):
    model, feeds = build(form, dtype)
    (result,) = topi_intel.compile(model, precision="float16" if dtype == np.float32 else "float32").run(feeds)
    (expected,) = reference(*build(form, np.float32))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-2 * np.abs(expected).max())


def test_a_mask_may_be_an_input():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        scores (float[6, 64] x, float[64, 64] w, float[6, 64] mask) => (y) {
            s = MatMul(x, w) a = Add(s, mask) y = Softmax(a)
        }
    """)
    feeds = {
        "x": normal(6, 64) / 8,
        "w": normal(64, 64),
        "mask": np.where(KEPT, 0, np.finfo(np.float32).min).astype(np.float32),
    }
    compiled = topi_intel.compile(model, precision="float16")
    np.testing.assert_allclose(compiled.run(feeds)[0], reference(model, feeds)[0], atol=2e-3)
    assert [port.stored for port in compiled.inputs] == ["float16", "float16", "float32"]


def test_a_huge_constant_that_reaches_a_layer_is_refused():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        scaled (float[4, 4] x) => (y) <float c = {1e9}> { a = Mul(x, c) b = Relu(a) y = MatMul(b, x) }
    """)
    with pytest.raises(topi_intel.Error, match=r"read by multiply, holds 1e\+09"):
        topi_intel.compile(model, precision="float16")
