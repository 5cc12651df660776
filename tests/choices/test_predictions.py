"""Configs for workloads that a log has no record of."""

import logging

import numpy as np
import pytest

import topi_intel
from tests.support.samples import reference
from topi_intel.choices import Chooser, Tuned, tuned
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.choices.tables import hand_written
from topi_intel.kernels import lookup
from topi_intel.shapes.sizes import symbol
from topi_intel.target import family_of
from topi_intel.tuning import prune_log
from topi_intel.workloads import Conv2d, Dense

FAMILY = family_of("intel/portable")
DIRECT = lookup.config_from_json({"template": "conv2d_pixels", "blocks": 4, "pixels": 4})
WINOGRAD = lookup.config_from_json({"template": "conv2d_winograd", "blocks": 4, "pixels": 4})


def conv(channels, size, window=3, **more):
    return Conv2d((1, channels, size, size), (channels, channels, window, window), padding=window // 2, **more)


def decided(workload, config, gain, device="here"):
    config = hand_written(workload, FAMILY) if gain == 1 else config
    return Record(device, FAMILY.name, workload, config, 1.0, final=True, baseline=float(gain), trials=8)


@pytest.fixture
def choose(tmp_path):
    def choose(records, workload, device="here", constant_weights=True):
        (log := tmp_path / "log.jsonl").unlink(missing_ok=True)
        append(log, records)
        choice = Chooser(FAMILY, Tuned(FAMILY, device, log)).choose(workload, constant_weights)
        assert choice.origin != "hand-written" or choice.config == hand_written(workload, FAMILY, constant_weights)
        return choice.origin, choice.config.template

    return choose


def test_the_nearest_clear_winner_is_taken_in_any_order(choose):
    records = [decided(conv(64, 16), WINOGRAD, 3), decided(conv(64, 16, 1), DIRECT, 2)]
    for order in (records, records[::-1]):
        assert choose(order, conv(64, 24)) == choose(order, conv(64, 24), None) == ("predicted", "conv2d_winograd")
        assert choose(order, conv(128, 12, 1)) == ("predicted", "conv2d_pixels")
    assert choose(records, conv(64, 16)) == ("tuned", "conv2d_winograd")
    assert choose(records[:1], conv(64, 24), constant_weights=False)[0] == "hand-written"


def test_an_open_size_is_predicted_too(choose):
    workload = Conv2d((symbol("batch"), 64, 24, 24), (64, 64, 3, 3), padding=1)
    assert choose([decided(conv(64, 16), WINOGRAD, 3)], workload) == ("predicted", "conv2d_winograd")


@pytest.mark.parametrize(
    "records",
    [
        [decided(conv(64, 16), DIRECT, 1.1)],
        [decided(conv(64, 16), DIRECT, 1.4), *(decided(conv(64, size), None, 1) for size in (20, 22, 28))],
        [decided(conv(1024, 2), DIRECT, 1.5)],
        [decided(conv(64, 16), DIRECT, 3, device="there")],
        [decided(conv(64, 16, dtype="float16"), DIRECT, 3)],
        [decided(Dense((16, 64), (64, 64)), lookup.config_from_json({"template": "dense"}), 3)],
        [decided(conv(64, 16), DIRECT, 3), Record("here", FAMILY.name, conv(64, 8), DIRECT, None, "wrong")],
        [decided(conv(64, 16), DIRECT, 3), Record("here", FAMILY.name, conv(64, 24), DIRECT, None, "crash")],
    ],
    ids=["slight", "outvoted", "distant", "another device", "another type", "another operator", "wrong", "failed here"],
)
def test_unclear_evidence_leaves_the_table(choose, records):
    assert choose(records, conv(64, 24))[0] == "hand-written"


def test_trials_predict_until_the_finals_and_after_pruning(tmp_path):
    known, log = conv(64, 16), tmp_path / "log.jsonl"
    times = {hand_written(known, FAMILY): 3.0, WINOGRAD: 4.0, DIRECT: 1.0}
    append(log, [Record("here", FAMILY.name, known, *pair, date=date) for date, pair in enumerate(times.items())])
    assert Tuned(FAMILY, "here", log).predicted(conv(64, 24)) == DIRECT
    assert prune_log(log, log).dropped == 1
    assert Tuned(FAMILY, "here", log).predicted(conv(64, 24)) == DIRECT


def test_a_shipped_log_predicts_on_its_device_unless_untuned(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "data_folder", lambda _: tmp_path)
    append(tmp_path / "device.jsonl", [decided(conv(64, 16), DIRECT, 3)])
    assert Tuned(FAMILY, "here").predicted(conv(64, 24)) == DIRECT
    for source in (Tuned(FAMILY, "there"), Tuned(FAMILY), Tuned(FAMILY, "here", shipped=False)):
        assert source.predicted(conv(64, 24)) is None


@pytest.mark.filterwarnings("error")
def test_a_predicted_kernel_says_so_and_is_right(tmp_path, pocl, caplog):
    workload, log = conv(64, 7, 1), tmp_path / "log.jsonl"
    append(log, [decided(conv(64, 8, 1), DIRECT, 3, pocl.identity)])
    with caplog.at_level(logging.INFO):
        model = topi_intel.compile(workload, device=pocl, tuning_log=log)
    assert "1 of 1 workloads are predicted" in caplog.text
    assert [kernel.config for kernel in model.kernels if kernel.origin == "predicted"] == [DIRECT.to_json()]
    inputs = workload.sample_inputs(np.random.default_rng(0))
    np.testing.assert_allclose(model.run(inputs)[0], reference(workload, inputs), atol=1e-4)
