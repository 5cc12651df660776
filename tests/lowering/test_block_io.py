"""Block reads and writes appear only where the extension's conditions are proved. Each kernel also runs, checked."""

import numpy as np
import pytest
from tvm import tirx

from tests.support.tir import SIZE, build, run, seq, store, when

LANE = np.arange(16)


def blocks(launch):
    """Whether the kernel has block reads, and whether it has block writes."""
    return tuple(f"intel_sub_group_block_{action}" in launch.source for action in ("read", "write"))


@pytest.mark.parametrize(
    ("dtype", "source", "result", "expected"),
    [
        ("float32", 16, 32, (True, True)),
        ("float32", 1, 4, (True, True)),
        ("float32", 1, 2, (True, False)),
        ("float16", 2, 8, (True, True)),
        ("float16", 1, 4, (False, False)),
        ("uint8", 4, 16, (True, True)),
        ("uint8", 2, 8, (False, False)),
    ],
)
def test_reads_need_4_bytes_of_alignment_and_writes_16(dtype, source, result, expected, intel_device):
    launch = build(lambda x, y, lane: store(y, result + lane, x[source + lane]), dtype=dtype, check=True)
    assert blocks(launch) == expected
    np.testing.assert_array_equal(run(launch, intel_device, dtype)[result + LANE], source + LANE)


@pytest.mark.parametrize(("stride", "written"), [(20, True), (18, False)])
def test_alignment_must_hold_in_every_iteration(stride, written):
    def rows(x, y, lane):
        row = tirx.Var("row", "int32")
        return tirx.For(row, 0, 4, tirx.ForKind.SERIAL, store(y, row * stride + lane, x[row * stride + lane]))

    assert blocks(build(rows)) == (True, written)


@pytest.mark.parametrize("index", [lambda n: n * 2, lambda n: 15 - n, lambda n: n + n // 8 * 16, lambda n: n % 8])
def test_lanes_must_be_neighbours(index, intel_device):
    launch = build(lambda x, y, lane: store(y, lane, x[index(lane)]), check=True)
    assert blocks(launch) == (False, True)
    np.testing.assert_array_equal(run(launch, intel_device)[:16], index(LANE))


def by_data(x, y, lane):
    return when(x[64 + lane * 2] < 70, store(y, lane, x[lane]))


def by_register(x, y, lane):
    own = tirx.decl_buffer((2,), "int32", "own", scope="local")
    return seq(tirx.AllocBuffer(own), store(own, 1, lane), when(own[1] < 3, store(y, lane, x[lane])))


def by_trip_count(x, y, lane):
    turn = tirx.Var("turn", "int32")
    return tirx.For(turn, 0, 3 - lane, tirx.ForKind.SERIAL, store(y, lane, x[lane]))


@pytest.mark.parametrize(
    "body", [lambda x, y, lane: when(lane < 3, store(y, lane, x[lane])), by_data, by_register, by_trip_count]
)
def test_all_lanes_must_get_there(body, intel_device):
    launch = build(body, check=True)
    assert blocks(launch) == (False, False)
    np.testing.assert_array_equal(run(launch, intel_device)[:4], [0, 1, 2, np.nan])


def test_base_from_each_lanes_own_data_is_not_uniform(intel_device):
    launch = build(lambda x, y, lane: store(y, lane, x[x[lane * 2].astype("int32") * 4 + lane]), check=True)
    assert blocks(launch) == (False, True)
    np.testing.assert_array_equal(run(launch, intel_device)[:16], 9 * LANE)


@pytest.mark.parametrize("options", [{"lanes": 8}, {"lanes": 24}, {"target": "intel/portable"}])
def test_a_row_must_be_one_full_sub_group(options):
    assert blocks(build(lambda x, y, lane: store(y, lane, x[lane]), **options)) == (False, False)


@pytest.mark.parametrize("target", ["intel/gen9", "intel/xe-hpg"])
@pytest.mark.parametrize(("dtype", "fill"), [("float32", 0), ("float32", -np.inf), ("float16", -2), ("uint8", 7)])
def test_guarded_reads_have_no_branch_and_stay_in_bounds(target, dtype, fill, intel_device):
    def padded(x, y, lane):
        row, part = tirx.Var("row", "int32"), tirx.Var("part", "int32")
        line = tirx.decl_buffer((4,), dtype, "line", scope="local")
        inside, start = tirx.all(row >= 1, row < 3), (row - 1) * (SIZE - 64)
        value = tirx.if_then_else(inside, x[start + part * 16 + lane], tirx.const(fill, dtype))
        fetch = tirx.For(part, 0, 4, tirx.ForKind.UNROLLED, store(line, part, value))
        keep = [store(y, row * 64 + index * 16 + lane, line[index]) for index in range(4)]
        return seq(tirx.AllocBuffer(line), tirx.For(row, 0, 4, tirx.ForKind.SERIAL, seq(fetch, *keep)))

    source = build(padded, target=target, dtype=dtype).source
    assert [line for line in source.splitlines() if "if (" in line and not line.endswith("{ break; }")] == []
    expected = np.concatenate([np.full(64, fill), np.arange(64), np.arange(SIZE - 64, SIZE), np.full(64, fill)])
    result = run(build(padded, target=target, dtype=dtype, check=True), intel_device, dtype)
    np.testing.assert_array_equal(result, expected)


def test_guard_on_the_lane_keeps_a_plain_read(intel_device):
    def tail(x, y, lane):
        return store(y, lane, tirx.if_then_else(lane < 5, x[SIZE - 5 + lane], tirx.const(-1, "float32")))

    launch = build(tail, check=True)
    assert blocks(launch) == (False, True)
    np.testing.assert_array_equal(run(launch, intel_device)[:16], np.where(LANE < 5, SIZE - 5 + LANE, -1))


def test_guard_on_data_holds_for_the_most_distant_values(intel_device):
    def below_five(x, y, lane):
        value = tirx.Var("value", "int32")
        chosen = tirx.if_then_else(value < 5, x[lane], tirx.const(-1, "int32"))
        return seq(tirx.Bind(value, x[lane] << 31), store(y, lane, chosen), store(y, 16 + lane, value))

    np.testing.assert_array_equal(run(build(below_five, dtype="int32"), intel_device, "int32")[:16], LANE)
