"""Lanes read each other's registers only where that is proved lawful, and share through local memory elsewhere."""

import numpy as np
import pytest
from tvm import tirx

from tests.support.tir import build, run, seq, store, when

LANE = np.arange(16)
WAYS = ("sub_group_broadcast(line", "intel_sub_group_shuffle(line", "__local float")


def sharing(pick, readers=16, place=lambda lane: lane):
    """The lanes put 32 values in a shared line, and the first `readers` each take one."""

    def body(x, y, lane):
        line = tirx.decl_buffer((32,), "float32", "line", scope="warp")
        fill = [store(line, start + place(lane), x[start + place(lane)]) for start in (0, 16)]
        return seq(tirx.AllocBuffer(line), *fill, when(lane < readers, store(y, lane, line[pick(lane)])))

    return body


@pytest.mark.parametrize(
    ("pick", "options", "way"),
    [
        pytest.param(lambda lane: lane * 0 + 19, {}, WAYS[0], id="one owner for all"),
        pytest.param(lambda lane: 16 + (lane + 3) % 16, {}, WAYS[1], id="an owner for each"),
        pytest.param(lambda lane: lane * 2, {}, WAYS[2], id="different registers"),
        pytest.param(lambda lane: lane * 0 + 19, {"readers": 2}, WAYS[2], id="the owner is not there"),
        pytest.param(lambda lane: 31 - lane, {"place": lambda lane: 15 - lane}, WAYS[2], id="stored by another"),
    ],
)
def test_way_of_sharing(pick, options, way, intel_device):
    launch = build(sharing(pick, **options), check=True)
    assert [text for text in WAYS if text in launch.source] == [way]
    readers = options.get("readers", 16)
    np.testing.assert_array_equal(run(launch, intel_device)[:readers], pick(LANE[:readers]))


def test_eight_lanes(intel_device):
    def body(x, y, lane):
        line = tirx.decl_buffer((16,), "float32", "line", scope="warp")
        fill = [store(line, start + lane, x[start + lane]) for start in (0, 8)]
        return seq(tirx.AllocBuffer(line), *fill, store(y, lane, line[8 + (lane + 3) % 8] + line[2]))

    launch = build(body, target="intel/xe-hpg", lanes=8, check=True)
    assert all(text in launch.source for text in ("sub_group_size(8)", "ti_read_float32_2", *WAYS[:2]))
    np.testing.assert_array_equal(run(launch, intel_device)[:8], 10 + (LANE[:8] + 3) % 8)
    assert "sub_group" not in build(body, target="intel/gen9", lanes=8).source


def test_without_sub_groups(pocl):
    launch = build(sharing(lambda lane: 31 - lane), target="intel/portable")
    assert "sub_group" not in launch.source
    np.testing.assert_array_equal(run(launch, pocl)[:16], 31 - LANE)
