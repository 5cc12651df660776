"""Outputs whose size depends on the data."""

from pathlib import Path

import numpy as np
import onnx
import pyopencl
import pytest

import topi_intel
from tests.support.compiled import agrees_at_each
from tests.support.models import ints, normal, reference
from topi_intel.analysis import verify
from topi_intel.kernels.detection import TESTS_PER_LAUNCH


def parse(signature, body):
    constants = """
        int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}, int64[1] rest = {-1},
        int64 last = {2}, int64[1] many = {9223372036854775807}, float[1] iou = {0.3}, float[1] least = {0.2}"""
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {signature} <{constants}> {{ {body} }}')


def assert_same(model, compiled, feeds):
    for result, expected in zip(compiled.run(feeds), reference(model, feeds), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_detectors_boxes_and_labels(tmp_path):
    model = parse(
        "(float[1, 70, 4] boxes, float[1, 3, 70] scores) => (kept, rows, best, int64[1] count, again)",
        """
        kept = NonMaxSuppression(boxes, scores, many, iou, least)
        which = Gather<axis = 1>(kept, last)
        plain = Squeeze(boxes, zero)
        chosen = Gather(plain, which)
        labels = Slice(kept, one, two, one)
        real = Cast<to = 1>(labels)
        rows = Concat<axis = 1>(chosen, real)
        best = Slice(rows, zero, four, zero)
        count = Shape(which)
        target = Concat<axis = 0>(one, count, rest)
        again = Reshape(chosen, target)""",
    )
    topi_intel.compile(model).save(tmp_path / "net.tpi")
    compiled, boxes, scores = topi_intel.load(tmp_path / "net.tpi"), normal(1, 70, 4), normal(1, 3, 70).round(1)
    for shift in (0, -2, 5):
        assert_same(model, compiled, {"boxes": boxes, "scores": scores + shift})
    assert [each.size for each in compiled.run([boxes, scores - 9])] == [0, 0, 0, 1, 0]


def test_boxes_that_a_threshold_has_selected():
    model = parse(
        "(float[30, 4] boxes, float[30] scores) => (chosen, lowest, again)",
        """
        high = Greater(scores, least)
        places = NonZero(high)
        rows = Squeeze(places, zero)
        some = Gather(boxes, rows)
        repeated = NonZero(high)
        theirs = Gather(scores, repeated)
        batch = Unsqueeze(some, zero)
        classes = Unsqueeze(theirs, zero)
        kept = NonMaxSuppression(batch, classes, many, iou)
        which = Gather<axis = 1>(kept, last)
        chosen = Gather(some, which)
        lowest = Gather(chosen, rest)
        positive = Relu(some)
        again = NonZero(positive)""",
    )
    compiled, feeds = topi_intel.compile(model), {"boxes": normal(30, 4), "scores": normal(30)}
    feeds["boxes"][0], feeds["scores"][0] = 9, 0
    assert_same(model, compiled, feeds)
    with pytest.raises(topi_intel.Error, match="Gather node 'lowest' has an index out of range"):
        compiled.run({**feeds, "scores": feeds["scores"] - 9})


def test_a_boolean_index():
    model = parse(
        "(float[40, 30] x, float[3] table) => (places, values, looked_up)",
        """
        high = Greater(x, iou)
        places = NonZero(high)
        pairs = Transpose(places)
        values = GatherND(x, pairs)
        flags = Cast<to = 7>(values)
        sign = Clip(flags, last, last)
        zeros = Equal(values, corner)
        corner = GatherND(x, origin)
        origin = Concat<axis = 0>(zero, zero)
        nine = Constant<value_int = -9>()
        index = Where(zeros, nine, sign)
        looked_up = Gather(table, index)""",
    )
    feeds = {"x": normal(40, 30), "table": normal(3)}
    feeds["x"][0, 0] = -7
    compiled = topi_intel.compile(model, check=True)
    assert_same(model, compiled, feeds)
    assert (
        verify.compare(compiled.outputs, compiled.run(feeds), verify.reference(model, list(feeds.values()))) == [0] * 3
    )


@pytest.mark.slow
def test_any_operator_may_follow():
    model = parse(
        "(int64[n, c] x, bool[m] mask) => (total, joined, rest_of, sums, rows, flat, sorted, order, squeezed)",
        """
        found = NonZero(x)
        total = ReduceSum(found, one)
        joined = Concat<axis = 1>(found, found)
        rest_of = Slice(found, one, many, one)
        axis = Squeeze(one, zero)
        sums = CumSum(found, axis)
        rows = Compress<axis = 0>(x, mask)
        flat = Compress(x, mask)
        count = Shape(flat)
        sorted, order = TopK(flat, count)
        squeezed = Squeeze(flat)""",
    )
    rng = np.random.default_rng(0)
    sizes = [(5, 4, 0.6), (400, 400, 0.5), (3, 1, 1), (4, 2, 0)]
    agrees_at_each(
        model, *({"x": rng.integers(1 + 3 * bool(p), size=(n, 3)), "mask": rng.random(m) < p} for n, m, p in sizes)
    )


@pytest.mark.slow
def test_unique():
    model = parse(
        "(float[n, c] x) => (a, b, c, d, e, f, g, h)",
        "a, b, c, d = Unique(x)  e, f, g, h = Unique<axis = 0, sorted = 0>(x)",
    )
    agrees_at_each(model, *({"x": normal(n, 2).round() + 0} for n in (7, 1, 300)))


def test_shapes_and_bounds_that_a_run_computes():
    model = parse(
        "(float[4, 6] x, int64[2] target, int64[1] a, int64[1] b, int64[1] k, float step) => "
        "(reshaped, sliced, back, padded, expanded, tiled, ints, floats, product)",
        """
        reshaped = Reshape(x, target)
        sliced = Slice(x, a, b, one)
        back = Slice(x, b, a, one, rest)
        pads = Concat<axis = 0>(zero, a, k, one)
        padded = Pad(x, pads)
        shape = Concat<axis = 0>(k, one, one)
        expanded = Expand(x, shape)
        repeats = Concat<axis = 0>(k, one)
        tiled = Tile(x, repeats)
        first = Squeeze(a)
        limit = Squeeze(k)
        ints = Range(first, limit, last)
        start = Squeeze(least)
        end = Cast<to = 1>(limit)
        floats = Range(start, end, step)
        turned = Transpose(x)
        product = MatMul(expanded, turned)""",
    )

    def feeds(target, a, b, k, step=0.5):
        numbers = {"target": ints(*target), "a": ints(a), "b": ints(b), "k": ints(k)}
        return {"x": normal(4, 6), "step": np.array(step, np.float32)} | numbers

    good = [feeds((3, 8), 1, 4, 2), feeds((-1, 2), -2, 2**63 - 1, 5, 0.7), feeds((0, -1), 3, -(2**63), 0, -1)]
    compiled = agrees_at_each(model, *good)
    assert compiled.outputs[4].shape[1:] == (4, 6)
    for bad, message in [
        (feeds((5, 5), 1, 4, 2), "Reshape node 'reshaped' cannot give"),
        (feeds((-1, -1), 1, 4, 2), "more than one -1"),
        (feeds((3, 8), 1, 4, -1), "Expand node 'expanded' is given a negative size"),
        (feeds((3, 8), 1, 4, 2**40), "32-bit indexing"),
        (feeds((3, 8), 1, 4, 2, 0), "step of zero"),
    ]:
        with pytest.raises(topi_intel.Error, match=message):
            compiled.run(bad)
        assert compiled.run(good[0])[0].shape == (3, 8)


def test_suppression_of_many_boxes_takes_several_bounded_launches(monkeypatch):
    model = parse(
        "(float[1, n, 4] boxes, float[1, 2, n] scores) => (kept)", "kept = NonMaxSuppression(boxes, scores, many, iou)"
    )

    def feeds(count):
        corners = normal(1, count, 2) * 100
        return {"boxes": np.concatenate([corners, corners + 1], -1), "scores": normal(1, 2, count)}

    compiled = agrees_at_each(model, feeds(9), feeds(0), feeds(1500))
    names, enqueue = [], pyopencl.enqueue_nd_range_kernel
    monkeypatch.setattr(pyopencl, "enqueue_nd_range_kernel", lambda *x: names.append(x[1].function_name) or enqueue(*x))
    kept = len(compiled.run(feeds(1500))[0]) // 2
    least_tests = kept * (kept - 1) // 2
    assert sum("suppress" in name for name in names) >= least_tests / (TESTS_PER_LAUNCH + 1500) > 3


def test_a_counted_output_of_format_version_2_still_opens():
    """Never make the fixture again. It is NonZero of 5 by 4 floats, compiled for intel/portable."""
    model, x = (
        topi_intel.load(Path(__file__).parents[1] / "runtime/fixtures/version2_counted.tpi"),
        normal(5, 4).round(),
    )
    np.testing.assert_array_equal(model.run([x])[0], np.nonzero(x))
    np.testing.assert_array_equal(model.run([x], on_device=True)[0].get(), np.nonzero(x))
