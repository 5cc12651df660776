"""Outputs whose size depends on the data."""

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.models import normal, reference
from topi_intel.analysis import verify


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
