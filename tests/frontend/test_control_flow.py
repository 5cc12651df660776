"""If, Loop and Scan at run time, and the inputs and dimensions that a user fixes."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyopencl.array import to_device

import topi_intel
from tests.support.compiled import agrees, agrees_at_each, parsed, stored_bytes
from tests.support.models import ints, normal
from topi_intel.analysis import verify

NUMBERS = dict(zero=np.int64(0), one=np.int64(1), i0=ints(0), i1=ints(1), half=np.float32(0.5))
# Only the first branch ties `bias` to the cache, and only the second has a table to index.
MERGED = parsed(
    """(float[1, new, 16] x, float[1, past, 16] cache, float[total, 1] bias, int64[1] row, bool[1] cached)
        => (float[] y, float[] present, float[] same) {
        present, same = If(cached) <
            then_branch = later () => (float[] sum, float[] kept) {
                k = MatMul(x, w)  longer = Concat<axis = 1>(cache, k)  sum = Add(longer, bias)
                kept = Identity(cache) },
            else_branch = first () => (float[] fresh, float[] table) {
                product = MatMul(x, w)  picked = Gather(rows, row)  fresh = Add(product, picked)
                table = Identity(rows) }>
        y = Tanh(present)
    }""",
    w=normal(16, 16) / 4,
    rows=normal(3, 1, 16),
)


def step(new, past, total, cached, row=0):
    shapes = {"x": (1, new, 16), "cache": (1, past, 16), "bias": (total, 1)}
    return {name: normal(*shape) for name, shape in shapes.items()} | {"row": ints(row), "cached": np.array([cached])}


def test_only_the_branch_taken_runs_and_has_a_say(tmp_path):
    feeds = [step(4, 0, 9, False), step(1, 4, 5, True, row=7), step(2, 70, 72, True), step(2, 3, 1, True)]
    model = agrees_at_each(MERGED, *feeds)
    assert stored_bytes(model) == 4 * (16 * 16 + 3 * 16)
    for bad, message in (step(1, 4, 6, True), "Add node 'sum'"), (step(1, 4, 6, False, 7), "Gather node 'picked'"):
        with pytest.raises(topi_intel.Error, match=message):
            model.run(bad)
    on_device = {name: to_device(model.queue, array) for name, array in feeds[2].items()}
    assert_array_equal(model.run(on_device, on_device=True)[0].get(), model.run(feeds[2])[0])
    sizes = {"new": 1, "past": 4, "total": 5}
    first, later = ({each.name for each in model.launches(sizes | {"cached": flag})} for flag in (0, 1))
    assert first != later and first | later == {kernel.name for kernel in model.kernels}
    assert {k.name for k, time in zip(model.kernels, model.prepare().times()[0], strict=True) if time} == later
    with pytest.raises(topi_intel.Error, match="no size is given for 'cached'"):
        model.launches(sizes)


def test_params_and_dimensions_fix_inputs():
    model = topi_intel.compile(MERGED, params={"cached": True, "row": [0]}, dimensions={"new": 2})
    assert not model.plan.steps
    assert [str(port.shape) for port in model.inputs] == ["(1, 2, 16)", "(1, past, 16)", "(past + 2, 1)"]
    feeds = step(2, 3, 5, True)
    assert_allclose(model.run([*feeds.values()][:3])[1][0, :3], feeds["cache"][0] + feeds["bias"][:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"catched": True}}, "'catched', which is no input"),
        ({"params": [True]}, "must map inputs' names"),
        ({"params": {"cached": [True, False]}}, r"has shape \(2,\)"),
        ({"params": {"row": [0.5]}}, "not exact in int64"),
        ({"dimensions": {"old": 1}}, "'old', which is no open dimension .* 'new', 'past', 'total'"),
        ({"dimensions": {"new": -1}}, "whole number"),
        ({"dimensions": {"new": 1}, "input_shapes": {"x": (1, 2, 16)}}, "'new' is 1 by dimensions"),
    ],
)
def test_bad_params_and_dimensions(options, message):
    with pytest.raises(topi_intel.Error, match=message):
        topi_intel.compile(MERGED, target="intel/portable", **options)


def test_conditions_on_shapes_need_no_wait_and_may_change_a_rank():
    network = parsed(
        """(float[1, n, 3] x) => (float[] y, float[] z) {
            n = Shape<start = 1, end = 2>(x)  single = Equal(n, i1)  long = Greater(n, three)
            y = If(single) <then_branch = a () => (float[] s) { s = Squeeze(x, i1) },
                            else_branch = b () => (float[] t) { t = Identity(x) }>
            z = If(long) <then_branch = c () => (float[] u) { u = Slice(x, i0, three, i1) },
                          else_branch = d () => (float[] v) { v = Neg(x) }>
        }""",
        three=ints(3),
        **NUMBERS,
    )
    model = agrees_at_each(network, *({"x": normal(1, n, 3)} for n in (5, 1, 2, 0)))
    assert len(model.launches({"n": 5})) == 1


GROWING = parsed(
    """(float[n, m] x, int64 most, float limit) => (float[] grown, float[] a, float[] b, float[] sums) {
        start = Less(half, limit)
        grown, a, b, sums = Loop(most, start, x, half, limit)
            <body = turn (int64 i, bool on, float[] rows, float p, float q)
            => (bool more, float[] longer, float q2, float p2, float[4] sum) {
            sum = ReduceSum<keepdims = 0>(rows, i0)  odd = Mod(i, two)  is_odd = Cast<to = 9>(odd)
            row = If(is_odd) <then_branch = e () => (float[] r) { r = Abs(sum) },
                              else_branch = f () => (float[] s) { at = Gather(rows, i)  s = Add(at, half) }>
            last = Unsqueeze(row, i0)  longer = Concat<axis = 0>(rows, last)
            largest = ReduceMax<keepdims = 0>(longer)  more = Less(largest, limit)
            q2 = Identity(q)  p2 = Identity(p) }>
    }""",
    two=np.int64(2),
    **NUMBERS,
)


def growing(rows, most, limit):
    return {"x": normal(rows, 4), "most": np.array(most), "limit": np.array(limit, np.float32)}


def test_a_loop_that_grows_swaps_and_stacks():
    cases = [(2, 9, 1e9), (3, 2**63 - 1, 50), (1, 0, 9), (2, 5, 0), (2, -3, 9), (40, 41, 1e30), (1, 1, 9)]
    model = agrees_at_each(GROWING, *(growing(*case) for case in cases))
    feeds = growing(2, 5, 1e9)
    shapes = {"x": (2, 4)}
    for result, wanted in zip(verify.reference(GROWING, [*feeds.values()], shapes), model.run(feeds), strict=True):
        assert_allclose(result, wanted, atol=1e-5)


def test_format_version_3_still_opens():
    """Never make the fixtures again. They are `GROWING` and `MERGED`, compiled for intel/portable."""
    folder = Path(__file__).parents[1] / "runtime" / "fixtures"
    agrees(topi_intel.load(folder / "version3.tpi"), GROWING, growing(3, 99, 50))
    merged = topi_intel.load(folder / "version3_fallback.tpi")
    for feeds in step(4, 0, 9, False), step(2, 3, 5, True), step(2, 3, 1, True):
        agrees(merged, MERGED, feeds)


@pytest.mark.parametrize("precision", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_a_scan_with_axes_and_directions_and_a_loop_inside(precision):
    network = parsed(
        """(float[b, 16] h, float[b, t, 16] x, float[t, 16] z) => (float[] last, float[] all, float[] back) {
            last, all, back = Scan(h, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0],
                scan_input_directions = [0, 1], scan_output_axes = [1, 0], scan_output_directions = [0, 1],
                body = cell (float[b, 16] old, float[b, 16] u, float[16] v)
                    => (float[b, 16] new, float[b, 16] o, float[16] r) {
                    mixed = Loop(two, , old) <body = twice (int64 i, bool on, float[] p) => (bool go, float[] q) {
                        go = Identity(on)  q = MatMul(p, w) }>
                    sum = Sum(mixed, u, v)  new = Tanh(sum)  o = Identity(new)  r = Neg(v) }>
        }""",
        w=normal(16, 16) / 5,
        two=np.int64(2),
    )
    feeds = [{"h": normal(b, 16), "x": normal(b, t, 16), "z": normal(t, 16)} for b, t in ((2, 5), (1, 1), (3, 30))]
    agrees_at_each(network, *feeds, precision=precision, tolerance=1e-4 if precision == "float32" else 2e-2)


def test_a_loop_that_gathers_a_sequence():
    network = parsed(
        """(float[n, m] x, int64[n] repeats) => (float[] y, float[] z, float[] w) {
            empty = SequenceEmpty()  n = Size(repeats)  rows = SplitToSequence(x)
            list = Loop(n, , empty)
                <body = turn (int64 i, bool on, seq(float[]) so_far) => (bool go, seq(float[]) more) {
                go = Identity(on)  row = SequenceAt(rows, i)  count = Gather(repeats, i)  tall = Unsqueeze(count, i0)
                shape = Concat<axis = 0>(tall, i1)  block = Expand(row, shape)  more = SequenceInsert(so_far, block) }>
            y = ConcatFromSequence<axis = 0>(list)
            pair = Loop(two, , empty) <body = both (int64 j, bool on, seq(float[]) s) => (bool go, seq(float[]) t) {
                go = Identity(on)  f = Cast<to = 1>(j)  item = Add(x, f)  t = SequenceInsert(s, item, zero) }>
            z = SequenceAt(pair, zero)
            pieces = SplitToSequence(y, repeats)  w = SequenceAt(pieces, zero)
        }""",
        two=np.int64(2),
        **NUMBERS,
    )
    agrees_at_each(network, *({"x": normal(len(each), 3), "repeats": ints(*each)} for each in ((2, 0, 3), (4,))))


def test_a_dimension_that_the_graph_settles_needs_no_argument():
    network = parsed(
        """(float[n, channels, h, 8] x, float[n, features] v) => (float[] y, float[] z) {
            moved = DepthToSpace<blocksize = 2>(x)  c = Conv(x, k)  y = Mul(moved, half)  g = Gemm(v, w)  z = Add(c, m)
            m = ReduceMean(g)
        }""",
        k=normal(5, 4, 1, 1),
        w=normal(6, 3),
        **NUMBERS,
    )
    model = agrees_at_each(network, {"x": normal(2, 4, 3, 8), "v": normal(2, 6)})
    assert [str(port.shape) for port in model.inputs] == ["(n, 4, h, 8)", "(n, 6)"]
