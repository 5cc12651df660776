"""The estimate, on kernels whose counts can be worked out by hand."""

import dataclasses
import json

import pytest

import topi_intel
from tests.support.devices import WIDE_ENGINES, fake, ip
from tests.support.tools import needs_tools
from topi_intel.analysis import gpu_compiler
from topi_intel.analysis.estimate import estimate, estimate_on
from topi_intel.runtime.launches import BufferArgument, Launch
from topi_intel.target import GPUS
from topi_intel.workloads import Dense

pytestmark = needs_tools
GROUPS, TURNS = 640, 50
GRID = """
__attribute__((intel_reqd_sub_group_size(16))) __attribute__((reqd_work_group_size(16, 8, 1)))
__kernel void grid(__global uint* rows, __global uint* columns, __global uint* out, int turns) {
  int own = sub_group_broadcast((int)get_local_id(1), 0);
  uint sum = 0;
  _Pragma("unroll 1") for (int turn = 0; turn < turns; ++turn)
    sum += intel_sub_group_block_read(rows + (turn * 4 + own / 2) * 16)
         * intel_sub_group_block_read(columns + (turn * 2 + own % 2) * 16);
  intel_sub_group_block_write(out + (get_group_id(0) * 8 + own) * 16, sum);
}"""


def grid(turns=TURNS, kind="temporary", source=GRID):
    """Work-groups of 4×2 threads. In each turn, a thread reads one cache line of its row and one of its column."""
    arguments = (*[BufferArgument(1 << 20, kind)] * 3, turns)
    return Launch("grid", source, 0, "generic", (), (16 * GROUPS, 8), (16, 8), arguments=arguments)


@pytest.mark.parametrize("name", ["intel/meteor-lake", "intel/arc-a770", "intel/arc-b580", "intel/arc-b390"])
def test_counts_follow_the_arguments_and_what_threads_share(name):
    gpu = GPUS[name]
    result = estimate([grid(), grid(2 * TURNS), grid(kind="input")], gpu)
    near, longer, far = result.launches
    assert (near.threads, near.gpu_threads, near.guessed) == (8 * GROUPS, gpu.threads, False)
    assert (near.waits, longer.waits) == (TURNS, 2 * TURNS)
    assert near.l2_bytes == GROUPS * 64 * (TURNS * (4 + 2) + 8)
    assert (near.bound, near.bounds["memory"]) == ("latency", 0)
    assert longer.microseconds == pytest.approx(2 * near.microseconds, rel=0.05)
    assert far.bounds["memory"] == pytest.approx(3 * 2**20 / gpu.memory_gbs / 1e3)
    assert far.bounds["latency"] > 1.5 * near.bounds["latency"]
    assert result.microseconds == pytest.approx(sum(each.microseconds + 2 for each in result.launches))


def test_a_trip_count_from_memory_is_flagged():
    result = estimate([grid(source=GRID.replace("turn < turns", "turn < rows[0]"))], GPUS["intel/arc-b580"])
    assert result.launches[0].guessed and "may be far off" in str(result)


def test_inspect_labels_its_estimate_or_says_why_it_has_none():
    dense = Dense((32, 64), (64, 64), "float16")
    report = gpu_compiler.report(dense, target="intel/arc-130v")
    assert report.compiled_for == "lnl-m" and "estimate for intel/arc-130v" in str(report)
    stored = json.loads(json.dumps(report.to_json()))["estimate"]
    assert stored["estimated_us"] == report.estimate.microseconds
    assert len(stored["launches"]) == sum(kernel.launches for kernel in report.kernels)
    old = gpu_compiler.report(dense, target="intel/xe-lp")
    assert old.to_json()["estimate"] is None and "no estimate for intel/iris-xe" in str(old)


def test_a_device_gets_the_estimate_of_its_gpu():
    card = fake(**WIDE_ENGINES, ip_version=ip(20, 1), compute_units=160, threads_per_unit=8)
    assert estimate_on(card, [grid()]).gpu is GPUS["intel/arc-b580"]
    assert estimate_on(dataclasses.replace(card, compute_units=128), [grid()]).gpu.cores == 16
    with pytest.raises(topi_intel.Error, match="no estimate for"):
        estimate_on(fake(kind="cpu"), [grid()])
