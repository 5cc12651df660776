import dataclasses
import itertools
import logging

import numpy as np
import pytest
import tvm
from tvm import relax

import topi_intel
from tests.support.samples import reference
from topi_intel.choices import Chooser, Tuned, tuned
from topi_intel.choices.history import History
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.choices.tables import hand_written
from topi_intel.errors import TuningLogWarning
from topi_intel.graph.pipeline import executable_pipeline
from topi_intel.kernels import lookup
from topi_intel.target import family_of, tvm_config
from topi_intel.workloads import Conv2d

CONV = Conv2d((1, 32, 8, 8), (32, 32, 1, 1))
FAMILY = family_of("intel/xe-lp")
HAND = hand_written(CONV, FAMILY)
A, B, C = [config for config in lookup.space(CONV, FAMILY) if config != HAND][:3]


def trial(config, seconds, device="here", target=FAMILY.name, **more):
    return Record(device, target, CONV, config, seconds, **more)


def final(config, trials, date, **more):
    return trial(config, 9.0, final=True, trials=trials, date=date, **more)


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def write(*records):
        path = tmp_path / f"{next(numbers)}.jsonl"
        append(path, records)
        return path

    return write


@pytest.fixture
def ship(tmp_path, monkeypatch):
    folder = tmp_path / "shipped"
    folder.mkdir()
    monkeypatch.setattr(tuned, "data_folder", lambda _: folder)
    return lambda *records: append(folder / "device.jsonl", records)


def choice(log=None, device="here", **more):
    chosen = Chooser(FAMILY, Tuned(FAMILY, device, log, **more)).choose(CONV)
    return chosen.config, chosen.origin


@pytest.mark.parametrize(
    ("records", "best"),
    [
        ([trial(A, 2.0), trial(B, 1.0), trial(C, None, failure="crash")], B),
        ([trial(A, 1.0, date=1), trial(A, 3.0, date=2), trial(B, 2.0)], B),
        ([trial(A, 1.0), trial(HAND, 2.0), final(HAND, 2, 5), trial(B, 0.5, date=6)], HAND),
        ([final(A, 8, 1), final(B, 8, 2), trial(C, 0.1)], B),
        ([final(A, 64, 1), final(B, 8, 2)], A),
        ([final(A, 8, 3), trial(A, 1.0, date=2), trial(A, None, failure="wrong", date=1), trial(B, 2.0)], B),
    ],
    ids=["fastest", "newest trial", "decision", "newest decision", "best informed decision", "once wrong"],
)
def test_what_records_amount_to_in_any_order(records, best):
    assert {History(list(order)).ranking()[0] for order in itertools.permutations(records)} == {best}


def test_a_verified_hand_written_config_counts_as_tuned(write):
    assert choice(write(trial(A, 1.0), final(HAND, 1, 1))) == (HAND, "tuned")


def test_times_are_never_compared_across_devices(write):
    log = write(trial(A, 5.0), trial(B, 1.0, "there"), trial(C, 0.1, "here", "intel/gen9"))
    assert choice(log) == (A, "tuned")
    assert choice(log, "there") == (B, "tuned")


def test_a_config_must_be_legal_but_need_not_be_in_the_grid(write):
    odd = lookup.config_from_json({"template": "conv2d_pixels", "pixels": 11})
    huge = dataclasses.replace(odd, blocks=10**30, pixels=10**30)
    other = lookup.config_from_json({"template": "dense"})
    assert odd not in lookup.space(CONV, FAMILY)
    assert choice(write(trial(huge, 1.0), trial(other, 2.0), trial(odd, 3.0))) == (odd, "tuned")
    assert choice(write(trial(huge, 1.0))) == (HAND, "hand-written")


def test_shipped_logs_need_their_device_and_target_and_yield_to_the_user(write, ship):
    ship(trial(A, 1.0), trial(C, 0.1, "there", "intel/gen9"))
    assert choice() == choice(write()) == (A, "tuned")
    assert choice(device="there") == choice(device=None) == choice(shipped=False) == (HAND, "hand-written")
    assert choice(write(trial(B, 7.0, "elsewhere"))) == (B, "tuned")


def test_use_log_holds_for_its_block_and_yields_to_an_argument(write):
    with topi_intel.use_log(write(trial(A, 1.0))):
        with topi_intel.use_log(write(trial(B, 1.0))):
            assert topi_intel.configs(CONV, FAMILY.name)[0] == B
        assert choice() == (A, "tuned")
        assert choice(write(trial(C, 1.0))) == (C, "tuned")
    assert choice() == (HAND, "hand-written")


def test_a_log_from_another_device_applies_with_a_warning_and_runs(write, intel_device, caplog):
    config = lookup.config_from_json({"template": "conv2d_pixels", "pixels": 3})
    with caplog.at_level(logging.INFO), pytest.warns(TuningLogWarning, match=r"another device.*Iris \(intel/xe-lp\)"):
        log = write(trial(config, 1.0, "Iris"))
        model = topi_intel.compile(CONV, tuning_log=log, device=intel_device, epilogue=lambda x: x * 2)
    assert "covers 1 of 1 workloads" in caplog.text
    assert [kernel.config for kernel in model.kernels if kernel.origin == "tuned"] == [config.to_json()]
    inputs = CONV.sample_inputs(np.random.default_rng(0))
    np.testing.assert_allclose(model.run(inputs)[0], 2 * reference(CONV, inputs), atol=1e-4)


def test_a_log_that_covers_nothing_says_so(write):
    with pytest.warns(TuningLogWarning, match="covers none"):
        topi_intel.compile(Conv2d((1, 16, 2, 2), (16, 16, 1, 1)), target=FAMILY.name, tuning_log=write(trial(A, 1.0)))


def test_use_log_reaches_the_relax_pipeline(write, caplog):
    builder = relax.BlockBuilder()
    data = relax.Var("data", relax.TensorType(CONV.data, "float32"))
    with builder.function("main", [data]):
        with builder.dataflow():
            result = builder.emit_output(relax.op.nn.conv2d(data, relax.const(np.ones(CONV.weight, "float32"))))
        builder.emit_func_output(result)
    config = lookup.config_from_json({"template": "conv2d_pixels", "pixels": 3})
    log = write(trial(config, 1.0))
    with caplog.at_level(logging.INFO), topi_intel.use_log(log), tvm.target.Target(tvm_config(FAMILY), host="c"):
        module = executable_pipeline()(builder.get())
    assert "covers 1 of 3 workloads" in caplog.text
    assert '\\"template\\": \\"conv2d_pixels\\", \\"blocks\\": 1, \\"pixels\\": 3' in module.script()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("logged", "target"), [("intel/xe-hpg", "intel/xe-lpg"), ("intel/xe-lp", "intel/xe-lp")])
def test_records_from_before_device_ids_are_this_devices_own(write, logged, target):
    other = [trial(config, 1.0, "Arc [0x7dd5]", target) for config in (B, C)]
    source = Tuned(family_of(target), "Arc [0x7d55]", write(trial(A, 2.0, "Arc", logged), *other))
    assert next(source(CONV)) == A
    source.report([CONV], [CONV])
