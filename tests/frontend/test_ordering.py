"""Sorts, running sums and scatters, also at lengths that take several passes."""

import numpy as np
import pytest
from tvm import relax

import topi_intel
from tests.support.compiled import check, floats
from tests.support.models import ints, make_model, node, normal
from tests.support.tvm_build import module_of
from topi_intel.analysis import verify

RANDOM = np.random.default_rng(0)


def test_top_k_keeps_ties_in_order():
    check(
        {"x": RANDOM.integers(-40, 40, (2, 1003, 3)).astype(np.float32), "wide": RANDOM.integers(-(2**62), 2**62, 97)},
        ("TopK", ["x", ints(70)], {"axis": 1}, 2),
        ("TopK", ["wide", ints(97)], {"largest": 0}, 2),
    )


def test_long_running_sums():
    check(
        {"x": normal(2, 5003, 2), "counts": RANDOM.integers(0, 2**40, 1500)},
        ("CumSum", ["x", np.int64(1)], {"exclusive": 1, "reverse": 1}),
        ("CumSum", ["counts", np.int64(0)], {}),
    )


def test_scatters_apply_repeated_updates_in_order():
    pairs = np.stack([RANDOM.integers(-7, 7, 150), RANDOM.integers(-5, 5, 150)], -1)
    check(
        {"x": normal(7, 5, 3), "pairs": pairs, "rows": normal(150, 3), "picks": RANDOM.integers(-5, 5, (6, 4, 2))},
        ("ScatterND", ["x", "pairs", "rows"], {}),
        ("ScatterND", ["x", pairs, "rows"], {"reduction": "add"}),
        ("ScatterElements", ["x", "picks", normal(6, 4, 2)], {"axis": 1, "reduction": "mul"}),
        ("GatherND", ["x", "pairs"], {}),
    )


def test_scatters_keep_infinities():
    check(
        {"x": floats(-np.inf, -np.inf, np.inf, 1), "picks": ints(1, 3)},
        ("ScatterElements", ["x", "picks", floats(-np.inf, 2)], {"reduction": "max"}),
        ("ScatterElements", ["x", ints(2, 0), floats(np.inf, 2)], {"reduction": "min"}),
    )


def test_nan_sorts_last_in_checked_mode_and_in_the_reference():
    x = np.where(RANDOM.random(100) < 0.1, np.nan, normal(100))
    model = make_model([node("TopK", ["x", "k"], ["y", "at"], largest=0)], {"x": x}, {"k": ints(100)}, ["y", "at"])
    for values, places in (topi_intel.compile(model, check=True).run([x]), verify.reference(model, [x])):
        np.testing.assert_array_equal(places, np.argsort(x, kind="stable"))
        np.testing.assert_array_equal(values, np.sort(x))


@pytest.mark.slow
def test_a_million_elements():
    count = 1_000_003
    check(
        {"x": normal(count), "picks": RANDOM.integers(0, count, (count, 1)), "steps": RANDOM.integers(0, 9, count)},
        ("TopK", ["x", ints(count)], {}, 2),
        ("CumSum", ["steps", np.int64(0)], {}),
        ("ScatterND", ["x", "picks", "x"], {"reduction": "max"}),
    )


def test_relaxs_own_operators():
    def body(_, x):
        pair = relax.op.topk(x, 3, axis=0)
        return relax.Tuple([pair[0], pair[1], relax.op.argsort(x, 0), relax.op.cumsum(x, 1)])

    x = normal(70, 2)
    values, places, order, sums = topi_intel.compile(module_of(main=([x.shape], body))).run([x])
    np.testing.assert_array_equal(order, np.argsort(x, 0))
    np.testing.assert_array_equal(places, order[:-4:-1])
    np.testing.assert_array_equal(values, np.sort(x, 0)[:-4:-1])
    np.testing.assert_array_equal(sums, np.cumsum(x, 1))
