import itertools

import numpy as np

from topi_intel.planning.memory import Placement, Value, join_in_place


def overlap(a, b):
    return a.buffer == b.buffer and a.offset < b.offset + b.size and b.offset < a.offset + a.size


def test_a_chain_takes_turns_on_two_buffers():
    values = [Value(size) for size in (256, 1024, 512, 512, 128)]
    assert sorted(Placement(list(itertools.pairwise(values))).sizes) == [512, 1024]


def test_values_that_are_alive_together_never_overlap():
    rng = np.random.default_rng(0)
    values = [Value(128 * int(rng.integers(1, 9)), pinned=bool(rng.random() < 0.1)) for _ in range(80)]
    launches = [[values[i], *(values[j] for j in rng.integers(max(0, i - 6), i + 1, 2))] for i in range(80)]
    placement = Placement(launches)
    last = {value: index for index, used in enumerate(launches) for value in used}
    for (_, a), (born, b) in itertools.combinations(enumerate(values), 2):
        assert not overlap(placement.view(a), placement.view(b)) or (last[a] < born and not a.pinned and not b.pinned)
    assert len(placement.sizes) < 25


def test_parts_lie_end_to_end_in_a_concatenation_of_concatenations():
    a, b, c, inner, outer = (Value(size) for size in (128, 256, 128, 384, 512))
    assert join_in_place([a, b], inner) and join_in_place([c, inner], outer)
    placement = Placement([[a], [b], [c], [outer]])
    assert [placement.view(value).offset for value in (c, a, b)] == [0, 128, 256]
    assert placement.sizes == [512]


def test_a_part_that_is_misaligned_repeated_or_an_output_is_copied():
    part = Value(128)
    assert not join_in_place([Value(64), Value(64)], Value(128))
    assert not join_in_place([part, part], Value(256))
    assert not join_in_place([Value(128, pinned=True), part], Value(256))
