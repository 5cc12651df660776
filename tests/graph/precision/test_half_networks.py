"""Graphs in float16, asked for with `precision` or written so, against ONNX Runtime in float32."""

import numpy as np
import pytest

import topi_intel
from tests.support.models import ints, make_model, node, normal, reference


def run_half(model, feeds, tolerance=4e-3, **options):
    compiled = topi_intel.compile(model, precision="float16", **options)
    for result, expected in zip(compiled.run(feeds), reference(model, feeds), strict=True):
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    return compiled


def residual_network():
    nodes = [
        node("Conv", ["x", "w0"], ["a"], pads=[1] * 4),
        node("BatchNormalization", ["a", "gamma", "beta", "beta", "variance"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Pad", ["c", "pads"], ["d"], mode="reflect"),
        node("Conv", ["d", "w1", "beta"], ["e"]),
        node("Add", ["e", "c"], ["f"]),
        node("Elu", ["f"], ["g"]),
        node("GlobalAveragePool", ["g"], ["h"]),
        node("Flatten", ["h"], ["i"]),
        node("Gemm", ["i", "w2"], ["y"], transB=1),
    ]
    # The first weights and the variance are past float16's range until they are folded together.
    weights = dict(w0=normal(20, 3, 3, 3) * 1e5, variance=np.full(20, 27e10, np.float32), gamma=normal(20, seed=1))
    weights |= dict(beta=normal(20), w1=normal(20, 20, 3, 3) / 13, w2=normal(10, 20), pads=ints(0, 0, 1, 1, 0, 0, 1, 1))
    feeds = {"x": normal(1, 3, 6, 6)}
    return make_model(nodes, feeds, weights), feeds


def test_a_network_keeps_its_fusions_and_its_types(tmp_path):
    model, feeds = residual_network()
    compiled = run_half(model, feeds)
    assert [k.workload["operator"] for k in compiled.kernels] == [
        "conv2d",
        "conv2d",
        "global_pool",
        "elementwise",
        "dense",
    ]
    assert {kernel.workload["dtype"] for kernel in compiled.kernels} == {"float16"}
    compiled.save(tmp_path / "half.tpi")
    np.testing.assert_array_equal(
        topi_intel.load(tmp_path / "half.tpi").run(feeds)[0], compiled.run(feeds)[0], strict=True
    )


@pytest.mark.slow
def test_a_variance_past_the_range_of_float16():
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("ReduceMean", ["a"], ["mean"], axes=[-1]),
        node("Sub", ["a", "mean"], ["centred"]),
        node("Mul", ["centred", "centred"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        node("Sqrt", ["variance"], ["deviation"]),
        node("Div", ["centred", "deviation"], ["b"]),
        node("MatMul", ["b", "w"], ["y"]),
    ]
    feeds = {"x": normal(3, 32) * 300}
    compiled = run_half(make_model(nodes, feeds, {"w": normal(32, 32)}, outputs=("y", "variance"), opset=13), feeds)
    assert [k.workload["dtype"] for k in compiled.kernels if k.name.startswith("dense")] == ["float16"] * 2


def test_concatenation_broadcasts_and_aliased_outputs():
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("ReduceSum", ["x", "axis"], ["sums"]),
        node("Mul", ["x", "sums"], ["b"]),
        node("Concat", ["a", "b", "x"], ["y"], axis=1),
        node("Flatten", ["a"], ["flat"]),
        node("Identity", ["x"], ["same"]),
    ]
    feeds = {"x": normal(1, 16, 4, 4)}
    weights = {"w": normal(16, 16, 1, 1), "axis": ints(1)}
    run_half(make_model(nodes, feeds, weights, outputs=("y", "flat", "same")), feeds)


def test_floats_that_stand_for_integers_are_not_rounded():
    nodes = [node("Cast", ["n"], ["y"], to=1), node("Cast", ["x"], ["whole"], to=6)]
    feeds = {"n": np.array([2049, 70001], np.int32), "x": np.array([2049, 70001], np.float32)}
    run_half(make_model(nodes, feeds, outputs=("y", "whole")), feeds, tolerance=0)


SUMS = {
    "mean": (node("ReduceMean", ["x"], ["y"], axes=[2]), (1, 2, 5000)),
    "global average": (node("GlobalAveragePool", ["x"], ["y"]), (1, 2, 20, 16, 16)),
    "instance norm": (node("InstanceNormalization", ["x", "one", "one"], ["y"]), (1, 2, 5000)),
    "layer norm": (node("LayerNormalization", ["x", "row"], ["y"]), (1, 2, 5000)),
    "log softmax": (node("LogSoftmax", ["x"], ["y"]), (2, 5000)),
    "response norm": (node("LRN", ["x"], ["y"], size=3), (1, 4, 2, 2)),
    "3-D convolution": (node("Conv", ["x", "cube"], ["y"]), (1, 2, 14, 14, 15)),
}


@pytest.mark.parametrize("name", ["mean", *(pytest.param(name, marks=pytest.mark.slow) for name in list(SUMS)[1:])])
def test_sums_of_a_float16_model_add_up_in_float32(name):
    operator, shape = SUMS[name]
    x = (normal(*shape) * (0.01 if name == "log softmax" else 100) + 300).astype(np.float16)
    weights = dict(one=np.ones(2), row=np.ones(5000), cube=np.full((1, 2, 14, 14, 14), 2.0**-10))

    def model(dtype):
        used = {key: value.astype(dtype) for key, value in weights.items() if key in operator.input}
        return make_model([operator], {"x": shape}, used, opset=17, dtype=dtype)

    (result,) = topi_intel.compile(model(np.float16)).run([x])
    (expected,) = reference(model(np.float32), {"x": x.astype(np.float32)})
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-3 * np.abs(expected).max())


def test_a_float16_model_takes_the_templates():
    nodes = [node("Conv", ["x", "w", "b"], ["a"], pads=[1] * 4), node("HardSwish", ["a"], ["y"])]
    arrays = {"x": normal(1, 3, 5, 5), "w": normal(8, 3, 3, 3), "b": normal(8)}
    x, w, b = (array.astype(np.float16) for array in arrays.values())
    compiled = topi_intel.compile(make_model(nodes, {"x": x}, {"w": w, "b": b}))
    (result,), (expected,) = compiled.run([x]), reference(make_model(nodes, arrays), arrays)
    assert result.dtype == np.float16 and compiled.kernels[0].workload["dtype"] == "float16"
    np.testing.assert_allclose(result, expected, rtol=0, atol=4e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("operator", "value", "message"),
    [
        ("MatMul", 1e5, r"weight of shape \(4, 4\).*1e\+05, outside float16's range.*float32"),
        ("MatMul", 1e-7, r"nothing above 1e-07, too small for float16's range"),
        ("Add", -1e9, r"constant of shape \(4, 4\), read by add, holds 1e\+09, outside float16's range"),
    ],
)
def test_a_constant_out_of_range_is_refused(operator, value, message):
    model = make_model([node(operator, ["x", "w"], ["y"])], {"x": (4, 4)}, {"w": np.full((4, 4), value, np.float32)})
    with pytest.raises(topi_intel.Error, match=message):
        topi_intel.compile(model, precision="float16")


def test_a_bound_may_be_out_of_range_but_not_an_input():
    nodes = [node("Clip", ["x", "", "huge"], ["a"]), node("Min", ["a", "huge"], ["y"])]
    feeds = {"x": normal(5)}
    compiled = run_half(make_model(nodes, feeds, {"huge": np.finfo(np.float32).max}), feeds)
    with pytest.raises(topi_intel.Error, match=r"'x' holds 7e\+04, outside float16's range"):
        compiled.run([np.array([0, np.inf, 7e4, np.nan, 1], np.float32)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_templates_formulas_and_generic_kernels_side_by_side(dtype):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Resize", ["c", "", "scales"], ["resized"], mode="linear"),
        node("ArgMax", ["c"], ["best"], axis=1),
        node("Transpose", ["c"], ["t"], perm=[0, 1, 3, 2]),
        node("MatMul", ["c", "t"], ["scores"]),
        node("Softmax", ["scores"], ["attention"]),
        node("CumSum", ["c", "axis"], ["sums"]),
        node("ConvTranspose", ["sums", "w"], ["grown"], strides=[2, 2]),
    ]

    def model(dtype):
        weights = dict(
            w=normal(6, 6, 1, 1, dtype=dtype) / 2, scales=np.array([1, 1, 2, 2], np.float32), axis=np.int64(1)
        )
        return make_model(nodes, {"x": x.shape}, weights, ("resized", "best", "attention", "grown"), dtype=dtype)

    x = normal(1, 6, 4, 4)
    results = topi_intel.compile(model(dtype), precision="float16").run([x.astype(dtype)])
    for result, expected in zip(results, reference(model(np.float32), {"x": x}), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=4e-3 * np.abs(expected).max())
