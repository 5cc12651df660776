"""Our converters on attributes that ONNX's own cases leave out, against ONNX Runtime. One model holds many nodes."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import check, floats
from tests.support.models import assert_matches, ints, make_model, node, normal

TARGETS = [[floats(1, 1, 2, 2)], [floats(1, 1, 0.6, 1.7)], ["", ints(1, 3, 7, 4)], ["", ints(1, 3, 1, 13)]]
METHODS = [{"nearest_mode": mode} for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
METHODS += [{"mode": "linear"}, {"mode": "cubic"}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mapping", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize_in_every_mode(mapping):
    calls = [
        ("Resize", ["x", "", *target], {"coordinate_transformation_mode": mapping, **method})
        for target, method in itertools.product(TARGETS, METHODS)
    ]
    check({"x": normal(1, 3, 5, 6)}, *calls)


def test_resize_as_exporters_write_it():
    check(
        {"x": normal(1, 3, 5, 6)},
        ("Resize", ["x", floats(), *TARGETS[0]], {"coordinate_transformation_mode": "asymmetric", **METHODS[0]}),
        ("Resize", ["x", floats(), floats(), ints(1, 3, 8, 4)], {"mode": "linear"}),
        opset=11,
    )
    check({"x": normal(1, 3, 5, 6)}, ("Upsample", ["x", *TARGETS[0]], {"mode": "linear"}), opset=9)


def test_transposed_convolution_sizes():
    weight, bias = normal(4, 3, 3, 2), normal(6)
    check(
        {"x": normal(1, 4, 3, 4), "line": normal(2, 4, 5)},
        ("ConvTranspose", ["x", weight, bias], {"group": 2, "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", ["x", weight], {"strides": [3, 2], "output_shape": [8, 9]}),
        ("ConvTranspose", ["line", normal(4, 2, 3)], {"strides": [2], "pads": [3, 1], "output_padding": [1]}),
    )


def test_pools_of_volumes():
    window = {"kernel_shape": [2, 3, 2], "strides": [2, 2, 3], "pads": [1, 1, 0, 0, 1, 1], "ceil_mode": 1}
    check(
        {"x": normal(2, 2, 4, 6, 6)},
        ("MaxPool", ["x"], {**window, "storage_order": 1}, 2),
        ("AveragePool", ["x"], window),
        ("AveragePool", ["x"], {**window, "count_include_pad": 1}),
    )


def test_pads_that_crop_and_pads_wider_than_the_data():
    check(
        {"x": normal(2, 4, 3), "fill": np.array(2.5, np.float32)},
        ("Pad", ["x", ints(0, -1, 2, 0, 2, 1)], {"mode": "reflect"}),
        ("Pad", ["x", ints(3, -2, 0, 1, 4, 0)], {"mode": "edge"}),
        ("Pad", ["x", ints(7, 5), "", ints(-1)], {"mode": "wrap"}),
        ("Pad", ["x", ints(0, 1, -1, 1, 0, 2), "fill"], {}),
        ("Pad", ["x", ints(0, 1, 0, 0, 0, 2), np.float32(-np.inf)], {}),
    )


def test_slices_gathers_and_scatters():
    check(
        {"x": normal(4, 5), "picks": ints(-1, 0, 3, -5), "rows": normal(2, 5)},
        ("Slice", ["x", ints(-1, 1), ints(-(2**63), 99), ints(1, 0), ints(-2, 2)], {}),
        ("Slice", ["x", ints(3), ints(1)], {}),
        ("Split", ["x"], {"axis": -1, "num_outputs": 3}, 3),
        ("Gather", ["x", "picks"], {"axis": 1}),
        ("Gather", ["x", np.int64(-2)], {}),
        ("CumSum", ["x", np.int64(-1)], {"exclusive": 1, "reverse": 1}),
        ("ScatterND", ["x", ints([-1], [1]), "rows"], {}),
    )


def test_normalisations_of_data_far_from_zero():
    check(
        {"x": normal(2, 4, 3, 2) + 30},
        ("LayerNormalization", ["x", normal(2, 4, 3, 2)], {"axis": 0}, 3),
        ("InstanceNormalization", ["x", normal(4), normal(4, seed=1)], {}),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_functions_that_tvm_names_as_in_c(dtype, tolerance):
    names = ["Acos", "Asin", "Asinh", "Atan", "Atanh", "Tan"]
    x = np.linspace(-0.9, 0.9, 7, dtype=dtype)
    nodes = [*(node(name, ["x"], [name]) for name in names), node("Concat", names, ["y"], axis=0)]
    assert_matches(make_model(nodes, {"x": x}), {"x": x}, tolerance)


def test_integer_arithmetic_is_exact():
    check(
        {
            "a": ints(-7, 7, 3, -1, 2**24 + 1),
            "b": ints(2, -2, 5, 3, 1),
            "small": np.int8([-128, -4, 5]),
            "e": ints(3, 0, 30, 65, 2),
        },
        ("Div", ["a", "b"], {}),
        ("Pow", ["a", "e"], {}),
        ("Clip", ["a", np.int64(-2), np.int64(2**24 + 1)], {}),
        ("Mod", ["small", np.int8(-3)], {}),
    )


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_a_shift_past_the_width_leaves_only_the_sign(dtype):
    nodes = [node("BitShift", ["x", "by"], [way], direction=way) for way in ("LEFT", "RIGHT")]
    feeds = {"x": dtype([-8, 4, -1, 5]), "by": dtype([32, 33, -1, 1])}
    left, right = topi_intel.compile(make_model(nodes, feeds, outputs=["LEFT", "RIGHT"], opset=28)).run(feeds)
    assert (left.tolist(), right.tolist()) == ([0, 0, 0, 10], [-1, 0, -1, 2])


def test_ties_and_infinities_in_orderings():
    x = floats([1, 3, 3, -np.inf, 1], [-np.inf] * 5)
    check(
        {"x": x},
        ("ArgMax", ["x"], {"axis": 1}),
        ("ArgMin", ["x"], {"axis": 1, "select_last_index": 1, "keepdims": 0}),
        ("TopK", ["x", ints(4)], {}, 2),
    )


def test_scalars_keep_every_digit():
    edge = np.float32(0.123456789)
    x = floats(np.nextafter(edge, -1), edge, np.nextafter(edge, 1))
    check({"x": x}, ("Equal", ["x", edge], {}), ("Greater", ["x", edge], {}))


def test_nearest_resize_takes_a_near_tie_for_a_tie():
    check({"x": np.arange(20, dtype=np.float32)}, ("Resize", ["x", "", "", ints(26)], {}))


def test_windows_that_hang_over_the_image():
    dilated = {"kernel_shape": [2, 2, 2], "strides": [3, 3, 3], "dilations": [2, 2, 2], "count_include_pad": 1}
    check(
        {"x": normal(1, 3, 7, 7), "ones": np.ones((1, 1, 4, 4, 4), np.float32)},
        ("AveragePool", ["ones"], {**dilated, "ceil_mode": 1}),
        ("AveragePool", ["x"], {"kernel_shape": [1280, 1280], "strides": [1280, 1280], "ceil_mode": 1}),
        ("MaxPool", ["x"], {"kernel_shape": [40, 30], "pads": [30, 20, 5, 8], "strides": [2, 3]}, 2),
    )


def test_roi_align_samples_by_each_regions_size():
    boxes = floats([0, 0, 18, 14], [3.3, 2.1, 5, 30], [-6, -6, 4, 4], [5, 5, 5, 5])
    inputs, bins = ["x", "boxes", "images"], {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    check(
        {"x": normal(2, 3, 8, 10), "boxes": boxes, "images": ints(1, 0, 1, 0)},
        ("RoiAlign", inputs, bins),
        ("RoiAlign", inputs, {**bins, "mode": "max", "coordinate_transformation_mode": "output_half_pixel"}),
        ("MaxRoiPool", ["x", np.insert(boxes, 0, [1, 0, 1, 0], 1)], {"pooled_shape": [3, 7], "spatial_scale": 0.5}),
    )


def test_bytes_wrap_around_inside_an_expression():
    feeds = {"a": np.int8([100, -100, 3, 7]), "b": np.int8([100, -100, 4, -9])}
    nodes = [
        node("Add", ["a", "b"], ["sum"]),
        node("Less", ["sum", "a"], ["less"]),
        node("Where", ["less", "sum", "b"], ["chosen"]),
        node("Max", ["chosen", "sum"], ["y"]),
        node("Trilu", ["rows"], ["upper"]),
        node("Mul", ["a", "column"], ["rows"]),
    ]
    a, b, column = *feeds.values(), np.int8([[3], [-2]])
    y, upper = topi_intel.compile(make_model(nodes, feeds, {"column": column}, ["y", "upper"])).run(feeds)
    np.testing.assert_array_equal(y, np.maximum(np.where(a + b < a, a + b, b), a + b), strict=True)
    np.testing.assert_array_equal(upper, np.triu(a * column), strict=True)


def test_the_bits_of_bytes_stay_bytes():
    feeds = {"a": np.uint8([200, 0, 3, 255]), "b": np.uint8([100, 255, 4, 1])}
    nodes = [node("BitwiseNot", "a", "n"), node("BitwiseXor", "ab", "x"), node("Max", "nx", "y")]
    assert_matches(make_model(nodes, feeds), feeds)


def test_whole_quotients_are_exact_where_division_is_by_the_reciprocal():
    """The source is edited to divide as Intel's GPU compiler does."""
    y = np.repeat(np.arange(1, 257, dtype=np.float32), 16)
    x = y * np.tile(np.arange(16, dtype=np.float32), 256)
    nodes = [node("Div", ["x", "y"], ["q"]), node("Floor", ["q"], ["whole"]), node("Div", ["x", "c"], ["by41"])]
    plan = topi_intel.compile(make_model(nodes, {"x": x, "y": y}, {"c": np.float32(41)}, ["whole", "by41"])).plan
    kernels = [replace(k, source=re.sub(r" / (\w+)\)", r" * (1.0f / \1))", k.source)) for k in plan.kernels]
    assert any("(1.0f / " in kernel.source for kernel in kernels)
    whole, by41 = topi_intel.Model(replace(plan, kernels=tuple(kernels))).run([x, y])
    np.testing.assert_array_equal(whole, x / y)
    np.testing.assert_array_equal(by41, x / np.float32(41))


def test_a_quotient_on_its_way_to_a_rounding_stays_out_of_the_weights():
    nodes = [node("MatMul", "xw", "p"), node("Div", "pd", "q"), node("Relu", "q", "r"), node("Floor", "r", "y")]
    feeds, weights = {"x": np.arange(41 * 64, step=41, dtype=np.float32)[:, None]}, {"w": floats([1]), "d": floats(41)}
    assert_matches(make_model(nodes, feeds, weights), feeds, tolerance=0)


def test_whole_averages_are_exact():
    x = np.arange(1, 200, dtype=np.float32)[None, :, None, None].repeat(41, 3)
    nodes = [node("AveragePool", "x", "a", kernel_shape=[1, 41]), node("GlobalAveragePool", "x", "b")]
    nodes += [node("ReduceMean", "x", "c", axes=[3]), *(node("Mul", 2 * name, name.upper()) for name in "abc")]
    for squares in topi_intel.compile(make_model(nodes, {"x": x}, outputs="ABC", opset=13)).run([x]):
        np.testing.assert_array_equal(squares, x[..., :1] ** 2)


def einsum_model(equation, *arrays):
    feeds = dict(zip("abc", arrays, strict=False))
    return make_model([node("Einsum", list(feeds), ["y"], equation=equation)], feeds)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc, bchw -> bqhw", [(2, 5, 7), (2, 7, 3, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jk,l->lk", [(3, 3, 4), (1, 2), (5,)]),
        ("i,i", [(6,), (6,)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    model = topi_intel.compile(einsum_model(equation, *arrays))
    np.testing.assert_allclose(model.run(arrays)[0], np.einsum(equation, *arrays), atol=1e-5, strict=True)
    assert all(kernel.origin != "generic" for kernel in model.kernels)


@pytest.mark.parametrize("equation", ["ij", "ijk,jk", "ij,ij", "ij,jk->x", "ij,jk->ii"])
def test_a_wrong_equation(equation):
    with pytest.raises(topi_intel.Error, match="its equation|does not fit the others"):
        topi_intel.compile(einsum_model(equation, normal(2, 3), normal(3, 4)))
