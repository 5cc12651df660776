"""The algebra of open sizes, against integers."""

import operator
import random

import pytest

from topi_intel.shapes import sizes
from topi_intel.shapes.sizes import OpenSizeError, at, symbol

N, M = symbol("n"), symbol("m")


def formula(rng, depth):
    if not depth:
        leaf = rng.choice(["n", "n", "m", rng.randint(-9, 9)])
        return lambda values: values.get(leaf, leaf)
    first, second, divisor = formula(rng, depth - 1), formula(rng, rng.randrange(depth)), rng.choice([2, 3, 4, 16, -2])
    join = rng.choice([operator.add, operator.sub, operator.mul, sizes.smaller, sizes.larger, None, None, None])
    divide = rng.choice([operator.floordiv, operator.floordiv, operator.mod])
    return lambda values: join(first(values), second(values)) if join else divide(first(values), divisor)


def test_formulas_keep_their_values_and_bounds():
    rng = random.Random(0)
    for _ in range(1500):
        compute = formula(rng, 4)
        size = compute({"n": N, "m": M})
        assert sizes.from_json(sizes.to_json(size)) == size
        low, high = sizes.bounds(size)
        for _ in range(5):
            values = {"n": rng.choice([0, 1, rng.randrange(99)]), "m": rng.randrange(40)}
            assert low <= at(size, values) == compute(values) <= high


def test_equal_sizes_have_one_form():
    assert ((N - 1) // 2 + 1 + 1) // 2 == -(-N // 4) == (N + 3) // 4
    assert (N + M) * 64 * N // (32 * N + 32 * M) == 2 * N
    assert 384 * N * M % 16 == 0 != N % 16


@pytest.mark.parametrize("question", [lambda: N > 1, lambda: range(N), lambda: N * 0.5, lambda: min(N, M)])
def test_what_only_a_run_can_answer_raises(question):
    with pytest.raises(OpenSizeError):
        question()
