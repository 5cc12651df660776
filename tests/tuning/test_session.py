"""The tuner's decisions, on a bench whose times are made up, so that each has one right answer."""

import time

import numpy as np
import pytest

import topi_intel
from tests.support.networks import FIRST, SECOND, small_network
from topi_intel.choices import Chooser, Tuned
from topi_intel.choices.log import read_log
from topi_intel.choices.tables import hand_written
from topi_intel.cli import main
from topi_intel.kernels import lookup
from topi_intel.support.processes import Failure
from topi_intel.target import family_of
from topi_intel.tuning import session, tuner
from topi_intel.tuning.finals import beats
from topi_intel.tuning.running import Site
from topi_intel.workloads import Conv2d, Workload

FAMILY = family_of("intel/xe-lp")


def is_hand_written(workload, config):
    return config == hand_written(workload, FAMILY)


class MadeUp:
    """Alone, every config beats the hand-written one. In the network, that holds only for FIRST."""

    site = Site(0, "made up", "a made-up device", FAMILY)

    def __init__(self):
        self.batches, self.contests = [], 0

    def alone(self, workload, config):
        return 1.0 if is_hand_written(workload, config) else 0.5

    def in_place(self, workload, config):
        cost = {FIRST: 100.0, SECOND: 10.0}.get(workload, 0.1)
        return cost * (1 if is_hand_written(workload, config) else 0.7 if workload == FIRST else 1.2)

    def slots(self):
        return 1

    def measure(self, batches):
        self.batches += batches
        return [(b.workload, config, self.alone(b.workload, config)) for b in batches for config in b.configs]

    def table(self, plan):
        def seconds(k):
            return self.in_place(Workload.from_json(k.workload), lookup.config_from_json(k.config)) if k.config else 0.1

        return np.tile(list(map(seconds, plan.kernels)), (9, 1))

    def contest(self, plans, seconds, share):
        self.contests += 1
        return [self.table(plan) for plan in plans]

    def close(self):
        pass


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_NETWORK_HEATS", 2)
    monkeypatch.setattr(session, "_OPERATOR_HEATS", 2)

    def tune(bench, source, **options):
        monkeypatch.setattr(tuner, "LocalBench", lambda *_: bench)
        return topi_intel.tune(source, tmp_path / "log.jsonl", **options)

    return tune


def chosen(report, workload):
    choice = Chooser(FAMILY, Tuned(FAMILY, "made up", report.log)).choose(workload)
    assert choice.origin == "tuned"
    return choice.config


def test_the_network_decides_and_costly_layers_go_first(tune):
    report = tune(bench := MadeUp(), small_network(), trials=10)
    assert list(dict.fromkeys(batch.workload for batch in bench.batches))[:2] == [FIRST, SECOND]
    assert is_hand_written(FIRST, bench.batches[0].configs[0])
    assert bench.batches[0].evict >= 4 * (2 * 32 * 32 + 48 * 32)

    first, second, *_ = report.results
    assert (first.workload, first.count, len(first.trials), first.before, first.after) == (FIRST, 2, 10, 100, 70)
    assert (second.workload, second.changed, second.before, second.after) == (SECOND, False, 10, 10)
    assert report.before - report.after == pytest.approx(60)
    assert chosen(report, FIRST) == first.config and not is_hand_written(FIRST, first.config)
    assert is_hand_written(SECOND, chosen(report, SECOND))

    records = read_log(report.log)
    again = tune(bench := MadeUp(), small_network(), trials=10)
    assert (bench.batches, bench.contests, read_log(report.log)) == ([], 1, records)
    assert again.results == report.results


def test_an_earlier_winner_is_beaten_or_kept(tune):
    winner = tune(MadeUp(), FIRST, trials=2).results[0].config

    class Flattering(MadeUp):
        def alone(self, workload, config):
            return 0.01

        def in_place(self, workload, config):
            return super().in_place(workload, config) * (0.9 if config == winner else 1)

    report = tune(Flattering(), FIRST, trials=6)
    assert (report.new_trials, report.results[0].after, chosen(report, FIRST)) == (4, 63, winner)


def test_finalists_that_fail_in_the_whole_model_are_left_out(tune, caplog):
    class Failing(MadeUp):
        def contest(self, plans, seconds, share):
            return [self.table(plans[0]), *(Failure("wrong", "made up") for _ in plans[1:])]

    assert is_hand_written(FIRST, chosen(tune(Failing(), FIRST, trials=2), FIRST))
    assert "failed in the whole model" in caplog.text


def test_a_wrong_hand_written_config_loses_however_fast(tune, caplog):
    class Wrong(MadeUp):
        def alone(self, workload, config):
            return Failure("wrong", "made up") if is_hand_written(workload, config) else 1.0

    assert not is_hand_written(SECOND, chosen(tune(Wrong(), SECOND, trials=2), SECOND))
    assert "please report this" in caplog.text


def test_the_time_limit_covers_the_finals(tune, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Slow(MadeUp):
        def measure(self, batches):
            now[0] += 2 * len(batches[0].configs)
            return super().measure(batches)

        def contest(self, plans, seconds, share):
            now[0] += seconds + 5 * max(len(plans) - 1, 1)
            return super().contest(plans, seconds, share)

    report = tune(Slow(), FIRST, time_limit=60)
    assert 45 < report.elapsed <= 60
    assert report.new_trials > 8 and report.trials_left > 0 and read_log(report.log)[-1].final
    assert "time limit" in str(report)


@pytest.mark.parametrize(("trial", "changed"), [(0.5, True), (0.9, False)])
def test_noisy_finals_keep_only_a_config_whose_trial_was_far_ahead(tune, trial, changed):
    class Noisy(MadeUp):
        def alone(self, workload, config):
            return 1.0 if is_hand_written(workload, config) else trial

        def contest(self, plans, seconds, share):
            base, *tables = super().contest(plans, seconds, share)
            return [base, *(table * np.geomspace(0.2, 5, 9)[:, None] for table in tables)]

    assert tune(Noisy(), FIRST, trials=2).results[0].changed is changed


def test_a_workload_with_no_trial_says_so(tune):
    report = tune(MadeUp(), FIRST, time_limit=0.1)
    (row,) = (line for line in str(report).splitlines() if line.startswith("conv2d"))
    assert row.endswith("not tried") and "1.00x" not in row
    assert report.to_json()["workloads"][0]["tried"] is False


@pytest.mark.slow
def test_with_no_model_a_spread_of_layers_is_tuned_and_predicts(tune, tmp_path, monkeypatch, capsys):
    class Unfitted(MadeUp):
        def in_place(self, workload, config):
            return self.alone(workload, config)

    monkeypatch.setattr(tuner, "LocalBench", lambda *_: Unfitted())
    monkeypatch.setattr(session, "_NETWORK_HEATS", 1)
    monkeypatch.chdir(tmp_path)
    assert main(["tune", "--trials", "2"]) == 0
    assert "topi-intel compile MODEL --log device.jsonl" in capsys.readouterr().out
    operators = {record.workload.operator for record in read_log("device.jsonl") if record.final}
    assert operators >= {"conv2d", "dense", "attention", "norm", "softmax", "pool2d"}
    chooser = Chooser(FAMILY, Tuned(FAMILY, "made up", "device.jsonl"))
    assert chooser.choose(Conv2d((1, 512, 14, 14), (256, 512, 1, 1))).origin == "predicted"
    with pytest.raises(topi_intel.Error, match="their own shapes"):
        tune(Unfitted(), None, input_shapes={"image": (1, 3, 8, 8)})


def test_noise_does_not_win():
    rng = np.random.default_rng(0)

    def wins(ratio, noise):
        return sum(beats(*(np.exp(rng.normal(0, noise, (2, 30))) * [[ratio], [1]])) for _ in range(200))

    assert wins(1.0, 0.2) <= 4
    assert wins(0.99, 0.001) == 0
    assert wins(0.9, 0.03) == 200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trials": 0}, "trials must be"),
        ({"trials": 2.5}, "trials must be"),
        ({"time_limit": float("nan")}, "time_limit must be"),
        ({"seed": -1}, "seed must be"),
        ({"target": "cuda"}, "unknown target"),
        ({"device": "no such device"}, "no OpenCL device matches"),
        ({"precision": "int4"}, "precision must be"),
        ({"input_shapes": {"data": (1,)}}, "own shapes"),
        ({"plot": "search.txt"}, "format of the plot"),
        ({"key": "k"}, "go together"),
        ({"tracker": "127.0.0.1", "key": "k"}, "HOST:PORT"),
        ({"tracker": "127.0.0.1:1", "key": "a b"}, "the key must be"),
        ({"tracker": "127.0.0.1:1", "key": "k", "device": 0}, "each worker chooses"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, cause):
    with pytest.raises(topi_intel.Error, match=cause):
        topi_intel.tune(FIRST, tmp_path / "log.jsonl", **options)
    assert not list(tmp_path.iterdir())
