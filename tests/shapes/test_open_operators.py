"""Operators at open sizes, the rare ones among them: 0, and a 1 that broadcasts."""

import re

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import agrees_at_each, floats, parsed
from tests.support.models import ints, make_model, node, normal

WEIGHTS = {f"i{n}".replace("-", "_"): ints(n) for n in (-1, 0, 1, 2, 3)} | dict(
    end=ints(2**62),
    k=normal(16, 16, 3, 3) / 9,
    dot=normal(16, 16, 1, 1) / 4,
    m=normal(16, 16) / 4,
    odd=floats(1, 1, 0.7, 1.3),
    region=floats(0, 0, -0.1, 0.2, 1, 1, 0.9, 1.2),
    pads=ints(0, 0, -1, 2, 0, 0, 2, -1),
    places=ints(0, -1, 0).reshape(1, 1, 3, 1),
    origin=ints(0, 1).reshape(1, 2),
)
HALVED = "h = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"
PICTURES = {
    "same": [
        'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, k)',
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, dot)',
        'y, _y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 2], strides = [2, 2]>(x)',
        'y = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 3], strides = [2, 3]>(x)',
        'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k)',
    ],
    "ceil": [
        "y = MaxPool<kernel_shape = [1, 2], strides = [2, 3], ceil_mode = 1>(x)",
        "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1,"
        " count_include_pad = 1>(x)",
    ],
    "resize": [
        f'{HALVED}(x)  g{HALVED[1:]}(h)  s = Shape(h)  y = Resize<mode = "linear">(g, , , s)',
        's2 = Shape(x)  y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(g, , , s2)',
        'y = Resize<mode = "cubic", exclude_outside = 1>(x, , odd)',
        'y = Resize<mode = "linear", antialias = 1>(x, , , s)',
        'y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">(x, region, , s)',
        "sides = Shape<start = 2>(h)"
        '  y = Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_smaller">(x, , , sides)',
    ],
    "moves": [
        "y = Pad(x, pads)",
        'y = Pad<mode = "edge">(x, pads)',
        "p = Slice(x, i0, i3, i2)  q = Less(p, p)  r = Cast<to = 7>(q)  y = ScatterElements<axis = 2>(x, r, p)",
        'u = Slice(x, i0, i1, i0)  v = ReduceMax<keepdims = 0>(u, i1)  y = ScatterND<reduction = "add">(x, origin, v)',
        "y = GatherElements<axis = 2>(x, places)",
        "y, _y = TopK<axis = 2>(x, i2)",
        "kept, _y = Dropout(x)  y = Hardmax<axis = 2>(kept)",
        "whole = Round(x)  y = ArgMax<axis = 3, select_last_index = 1>(whole)",
    ],
    "time first": [
        "c = Conv(x, k)  f = ReduceMean<keepdims = 0>(c, i2)  t = Transpose<perm = [2, 0, 1]>(f)"
        "  e = MatMul(t, m)  y = LogSoftmax(e)",
        "later = Slice(x, i1, end)  y = Conv(later, dot)",
        "rows = Reshape(x, to)  to = Concat<axis = 0>(i_1, i2, i2)  y = Softmax(rows)",
    ],
}


def several(inputs, bodies):
    """One model with the results `y` and `_y` of each body."""
    bodies = [re.sub(r"\by\b", f"y{n}", body).replace("_y =", f"z{n} =") for n, body in enumerate(bodies)]
    outputs = [f"{letter}{n}" for n, body in enumerate(bodies) for letter in "yz" if f"{letter}{n}" in body]
    return parsed(f"({inputs}) => ({', '.join(outputs)}) {{ {' '.join(bodies)} }}", **WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", PICTURES)
def test_pictures(name):
    shapes = (2, 16, 7, 9), (1, 16, 3, 4), (1, 16, 40, 18)
    agrees_at_each(several("float[n, 16, a, b] x", PICTURES[name]), *({"x": normal(*shape)} for shape in shapes))


def test_empty_axes():
    bodies = [
        "y = Softmax(x)",
        "y = ReduceSum(x, i1)",
        "y = ReduceMax(x, i1)",
        "y = ReduceMean(x, i1)",
        "y = Slice(x, i1, end, i1)",
    ]
    bodies += ["y = Slice(x, i0, i_1, i1)", "y = Slice(x, i_1, end, i1)", "t = Transpose(x)  y = MatMul(x, t)"]
    agrees_at_each(several("float[2, n] x", bodies), *({"x": normal(2, n)} for n in (3, 0, 1, 20)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["intel/xe2", "intel/xe-hpg"])
def test_a_product_over_an_empty_axis(target):
    network = several("float[r, n] x, float[n, c] z", ["p = MatMul(x, z)  y = Cos(p)"])
    feeds = ({"x": normal(40, n), "z": normal(n, 64)} for n in (33, 0))
    agrees_at_each(network, *feeds, target=target, precision="float16", tolerance=5e-2)


def test_a_size_of_one_broadcasts_at_no_cost_to_the_others(tmp_path):
    bodies = ["p = MatMul(x, m)  s = Add(p, z)  y = Mul(s, x)", "shape = Shape(z)  y = Expand(x, shape)"]
    network = several("float[2, a, 16] x, float[2, b, 16] z", bodies)
    pairs = (3, 3), (1, 4), (5, 1), (1, 0), (1, 1), (2, 2)
    feeds = [{"x": normal(2, a, 16), "z": normal(2, b, 16, seed=1)} for a, b in pairs]
    model = agrees_at_each(network, *feeds)
    equal = topi_intel.compile(several("float[2, a, 16] x, float[2, a, 16] z", bodies))
    assert model.kernels == equal.kernels and not equal.plan.fallbacks
    model.save(tmp_path / "net.tpi")
    loaded = topi_intel.load(tmp_path / "net.tpi")
    np.testing.assert_array_equal(loaded.run(feeds[1])[0], model.run(feeds[1])[0])
    with pytest.raises(topi_intel.Error, match="dimensions disagree"):
        loaded.run([normal(2, 2, 16), normal(2, 3, 16)])


def test_a_squeeze_with_no_axes_drops_whichever_are_one():
    shapes = (2, 1, 3), (1, 1, 3), (2, 1, 1), (1, 1, 1), (0, 1, 2)
    agrees_at_each(several("float[a, 1, b] x", ["y = Squeeze(x)"]), *({"x": normal(*shape)} for shape in shapes))


def test_a_dimensions_name_stays_text_in_a_generic_kernel():
    names = "/enc/n_2f_ + 1", "float"
    network = make_model(
        [node("LpPool", ["x"], ["y"], kernel_shape=[2]), node("GlobalLpPool", ["x"], ["z"])],
        {"x": (2, *names)},
        {},
        "yz",
    )
    model = agrees_at_each(network, {"x": normal(2, 3, 4)})
    assert tuple(map(str, model.inputs[0].shape[1:])) == names
    assert "generic" in {kernel.origin for kernel in model.kernels}


def test_few_rows_times_a_matrix_of_open_height():
    network = several("float[b, 10, n] x, float[b, n, 32] z", ["y = MatMul(x, z)"])
    agrees_at_each(network, *({"x": normal(b, 10, n), "z": normal(b, n, 32)} for b, n in ((2, 70), (1, 0))))


def test_an_axis_that_is_always_empty_beside_open_ones():
    bodies = ["none = Slice(x, i0, i0, i1)  y = Neg(none)", "y = Concat<axis = 1>(y0, x)", "y = ReduceMax(none, i1)"]
    bodies += ["t = Transpose(none)  y = MatMul(none, t)"]
    network = several("float[n, 3] x, float[1, m] unused", bodies)
    agrees_at_each(network, *({"x": normal(n, 3), "unused": normal(1, 2)} for n in (4, 1)))
