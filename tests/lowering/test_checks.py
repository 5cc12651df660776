"""Checked mode catches each kind of violation. The faulty calls are put in by hand: the lowering makes none."""

import numpy as np
import pytest
from tvm import tirx

import topi_intel
from tests.support.tir import SIZE, build, executor, run, seq, store, when
from topi_intel.lowering.intrinsics import BlockAccess, from_lane
from topi_intel.workloads import Conv2d, Dense

SOURCE = np.arange(SIZE, dtype=np.float32)


def read(buffer, base, width=1):
    value = BlockAccess("read", str(buffer.dtype), width).call(buffer.data, base)
    return value if width == 1 else tirx.Shuffle([value], [0])


def write(buffer, base, value):
    return tirx.Evaluate(BlockAccess("write", "float32").call(buffer.data, base, value))


def in_local_memory(x, y, lane):
    line = tirx.decl_buffer((16,), "float32", "line", scope="shared")
    return seq(tirx.AllocBuffer(line), store(line, lane, x[lane]), store(y, lane, line[lane + 1]))


def after_a_good_broadcast(x, y, lane):
    faulty = when(lane < 8, store(y, 16 + lane, from_lane(x[lane], 1, True)))
    return seq(store(y, lane, from_lane(x[lane], 0, True)), faulty)


FAULTS = {
    "block read of source is out of bounds": lambda x, y, lane: store(y, lane, read(x, SIZE - 15)),
    "block read of source is out of bounds$": lambda x, y, lane: store(y, lane, read(x, -1)),
    "read of source is out of bounds$": lambda x, y, lane: store(y, lane, read(x, SIZE - 48, width=4)),
    "block write of result is out of bounds": lambda x, y, lane: write(y, SIZE - 12, x[lane]),
    "block write of result is misaligned": lambda x, y, lane: write(y, 2, x[lane]),
    "block read of source has pointers that differ": lambda x, y, lane: store(y, lane, read(x, lane // 15 * 16)),
    "block write of result has pointers that differ": lambda x, y, lane: write(y, lane * 4, x[lane]),
    "block read of source is not reached by the full": lambda x, y, lane: when(lane < 15, store(y, lane, read(x, 0))),
    "block write of result is not reached by the full": lambda x, y, lane: when(lane > 0, write(y, 0, x[lane])),
    "broadcast of source is not reached by the full": after_a_good_broadcast,
    "broadcast of source names lanes that differ": lambda x, y, lane: store(y, lane, from_lane(x[lane], lane, True)),
    "shuffle of source names a lane that does not": lambda x, y, n: store(y, n, from_lane(x[n], n + 1, False)),
    "shuffle of source is not reached": lambda x, y, n: when(n < 4, store(y, n, from_lane(x[n], 15 - n, False))),
    "a read of source is out of bounds": lambda x, y, lane: store(y, lane, x[lane * 18]),
    "a write of result is out of bounds": lambda x, y, lane: store(y, lane * 2 - 1, x[lane]),
    "a read of line is out of bounds": in_local_memory,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_named_and_does_no_harm(fault, intel_device):
    runner = executor(build(FAULTS[fault], check=True), intel_device)
    with pytest.raises(topi_intel.Error, match=fault):
        runner.run([SOURCE])
    assert runner.damaged_buffers() == []


def test_half_read_needs_four_bytes_alignment(intel_device):
    def at(base):
        return build(lambda x, y, lane: store(y, lane, read(x, base)), check=True, dtype="float16")

    np.testing.assert_array_equal(run(at(2), intel_device, "float16")[:16], SOURCE[2:18])
    with pytest.raises(topi_intel.Error, match="block read of source is misaligned"):
        run(at(1), intel_device, "float16")


def test_work_group_that_leaves_a_sub_group_short(intel_device):
    with pytest.raises(topi_intel.Error, match="not reached by the full sub-group"):
        run(build(lambda x, y, lane: store(y, lane, read(x, 0)), check=True, lanes=8), intel_device)


def test_accesses_at_the_very_edges_pass(intel_device):
    def edges(x, y, lane):
        return seq(write(y, SIZE - 16, read(x, 0)), store(y, 15 - lane, read(x, SIZE - 64, width=4)))

    result = run(build(edges, check=True), intel_device)
    np.testing.assert_array_equal(result[-16:], SOURCE[:16])
    np.testing.assert_array_equal(result[15::-1], SOURCE[-64:-48])


def test_checks_leave_results_as_they_are(intel_device):
    conv = Conv2d(data=(1, 20, 5, 6), weight=(20, 20, 3, 3), padding=1)
    inputs = [np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32) for shape in (conv.data, conv.weight)]
    config = {"template": "conv2d_rows", "pixels": 2, "split": 2}
    plain, checked = (
        topi_intel.compile(conv, target="intel/gen9", device=intel_device, config=config, check=check)
        for check in (False, True)
    )
    assert len(checked.plan.checks) == len(checked.kernels)
    np.testing.assert_array_equal(checked.run(inputs)[0], plain.run(inputs)[0])


def test_faulty_lowering_is_reported_by_kernel_also_once_saved(intel_device, monkeypatch, tmp_path):
    call = BlockAccess.call
    monkeypatch.setattr(BlockAccess, "call", lambda self, data, base, *rest: call(self, data, base + 16, *rest))
    dense = Dense(data=(1, 16), weight=(16, 16))
    topi_intel.compile(dense, target="intel/gen9", check=True).save(tmp_path / "net.tpi")
    model = topi_intel.load(tmp_path / "net.tpi", intel_device)
    with pytest.raises(topi_intel.Error, match=f"kernel {model.kernels[0].name} failed: a block .* out of bounds"):
        model.run([np.ones(dense.data, np.float32), np.ones(dense.weight, np.float32)])
