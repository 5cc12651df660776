"""The tuner on a real device. Bad kernels go to a CPU, where they can harm nothing but their own process."""

import dataclasses
import json
import logging
import os
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

import topi_intel
from tests.support.children import kill_and_see_children_follow, started, wait_until
from tests.support.networks import FIRST, small_network
from tests.support.samples import reference
from topi_intel.choices.log import read_log
from topi_intel.cli import main
from topi_intel.kernels import lookup
from topi_intel.runtime import Kernel, find_device
from topi_intel.support.processes import Failure
from topi_intel.target import family_of
from topi_intel.tuning import building, tuner
from topi_intel.tuning.bench import Batch, LocalBench
from topi_intel.workloads import Conv2d, Conv2dTranspose, Dense, Elementwise, GlobalPool, Matmul, Pool2d, Softmax

DENSE = Dense((8, 32), (32, 32))
FAULTS = [
    ("crash", "", "out[1L << 44] = 0;"),
    ("timeout", "", "while (out[0] != 12345.f) out[1] = 0;"),
    ("build", "rejected a kernel", "not OpenCL"),
    ("wrong", "1 of 256 results are off", "out[77] += 0.01f;"),
    ("wrong", "1 of 256 results are off", "out[77] = NAN;"),
    ("wrong", "outside its buffers", "out[256] = 0;"),
]


def with_fault(plan, code):
    source = f"kernel void fault(volatile global float *out) {{ {code} }}"
    fault = Kernel("fault", source, 0, "generic", (plan.outputs[0].view,), (1,), (1,))
    return dataclasses.replace(plan, kernels=(*plan.kernels, fault))


@pytest.fixture(scope="module")
def shared_bench():
    with closing(LocalBench("cpu")) as bench:
        yield bench


@pytest.fixture
def bench(shared_bench, monkeypatch):
    """Starting its processes takes longer than most tests, so `tune` gets the same one each time."""
    monkeypatch.setattr(tuner, "LocalBench", lambda *_: shared_bench)
    monkeypatch.setattr(shared_bench, "close", lambda: None)
    return shared_bench


@pytest.mark.slow
def test_bad_kernels_become_failed_records_and_the_search_goes_on(bench, monkeypatch, tmp_path):
    codes, injected, lower = list(FAULTS), {}, bench.lower
    hand_written = topi_intel.configs(DENSE, bench.site.family)[0]

    def faulty(builder, workload, config):
        plan = lower(builder, workload, config)
        if config != hand_written and codes:
            injected[config] = codes.pop()
            return with_fault(plan, injected[config][2])
        return plan

    monkeypatch.setattr(bench, "lower", faulty)
    log = tmp_path / "log.jsonl"
    report = topi_intel.tune(DENSE, log, trials=9, timeout=2, plot=tmp_path / "search.png")

    *trials, decision = read_log(log)
    assert len(trials) == 9 and len(injected) == len(FAULTS) == report.results[0].trials.count(None)
    for record in trials:
        kind, detail, _ = injected.get(record.config, (None, "", ""))
        assert record.failure == kind and detail in (record.detail or "")
    assert decision.final and decision.config not in injected
    assert (tmp_path / "search.png").read_bytes().startswith(b"\x89PNG")

    model = topi_intel.compile(DENSE, device="cpu", tuning_log=log)
    assert [kernel.config for kernel in model.kernels if kernel.origin == "tuned"] == [decision.config.to_json()]
    inputs = DENSE.sample_inputs(np.random.default_rng(1))
    np.testing.assert_allclose(model.run(inputs)[0], reference(DENSE, inputs), atol=1e-4)


def test_equal_sources_are_timed_once(bench, monkeypatch):
    workload = Dense((4, 16), (16, 16))
    configs = tuple(lookup.space(workload, bench.site.family)[:2])
    plan = building.lower(workload, configs[0], bench.site.family)
    monkeypatch.setattr(bench, "lower", lambda *_: plan)
    calls, call = [], bench._runner.call
    monkeypatch.setattr(bench._runner, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    first, second = (seconds for *_, seconds in bench.measure([Batch(workload, configs, evict=1 << 20)]))
    assert first == second > 0 and len(calls) == 1


def test_a_contest_goes_on_without_a_plan_that_disagrees(bench):
    plan = building.lower(DENSE, topi_intel.configs(DENSE, bench.site.family)[0], bench.site.family)
    first, wrong, last = bench.contest([plan, with_fault(plan, FAULTS[3][2]), plan], 0, 1e-4)
    assert wrong.kind == "wrong"
    assert first.shape == last.shape == (7, len(plan.kernels)) and first.min() > 0


def test_a_kernel_that_spills_is_refused():
    if building.gpu_compiler.spills("kernel void k() {}", "intel/gen9") is None:
        pytest.skip("needs ocloc")
    source = """__attribute__((intel_reqd_sub_group_size(16))) kernel void big(global float *p, int n) {
        float sums[120] = {0};
        for (int i = 0; i < n; i++) {
            float x = p[get_global_id(0) + i];
            _Pragma("unroll") for (int k = 0; k < 120; k++) sums[k] = sums[k] * x + k;
        }
        _Pragma("unroll") for (int k = 0; k < 120; k++) p[get_global_id(0) + k * n] = sums[k];
    }"""
    with pytest.raises(Failure, match="spill: big spills"):
        building.build(find_device("cpu").index, [("big", source)], family_of("intel/gen9"))


@pytest.mark.slow
def test_a_killed_tuner_resumes(bench, tmp_path, capfd):
    log, scratch = tmp_path / "log.jsonl", tmp_path / "scratch"
    scratch.mkdir()
    command = ["tune", json.dumps(DENSE.to_json()), "--log", str(log), "--device", "cpu", "--trials"]
    with started("-m", "topi_intel", *command, 500, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        wait_until(lambda: process.poll() is not None or (log.exists() and log.read_bytes().count(b"\n") >= 2))
        kill_and_see_children_follow(process)
    assert not list(scratch.glob("topi-intel-*"))
    before, saved = read_log(log), log.read_bytes()
    assert len(before) >= 2 and not any(record.final for record in before)

    assert main([*command, str(len(before) + 2), "--json"]) == 0
    output, progress = capfd.readouterr()
    *trials, decision = read_log(log)
    assert log.read_bytes().startswith(saved)
    assert len(trials) == len({record.config for record in trials}) == len(before) + 2 == decision.trials
    assert json.loads(output)["new_trials"] == 2 and "[2/2] dense 8x32 32x32: best" in progress


def test_a_tuned_network_is_covered_and_right(bench, tmp_path, caplog):
    network, log = small_network(), tmp_path / "log.jsonl"
    report = topi_intel.tune(network, log, trials=2)
    assert {result.workload: result.count for result in report.results}[FIRST] == 2
    assert report.after <= report.before and bench.site.label in str(report)
    with caplog.at_level(logging.INFO):
        model = topi_intel.compile(network, device="cpu", tuning_log=log)
    assert "covers 4 of 4 workloads" in caplog.text and {kernel.origin for kernel in model.kernels} == {"tuned"}
    inputs = {"x": np.random.default_rng(0).standard_normal(FIRST.data, np.float32)}
    (expected,) = onnxruntime.InferenceSession(network.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(model.run(inputs)[0], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    [
        Conv2d((1, 40, 9, 9), (33, 40, 3, 3), padding=1),
        Conv2d((1, 3, 9, 9), (16, 3, 3, 3), stride=2),
        Conv2d((1, 24, 9, 9), (24, 1, 3, 3), groups=24),
        Conv2d((1, 32, 7, 7), (32, 32, 3, 3), dtype="float16"),
        Conv2dTranspose((1, 16, 5, 5), (16, 16, 2, 2), stride=2),
        Matmul((2, 9, 20), (2, 20, 17)),
        Pool2d((1, 20, 9, 9), 3, "avg", 2, 1),
        GlobalPool((1, 20, 7, 7)),
        Softmax((3, 100)),
        Elementwise((1, 20, 5, 5), packed=True),
        Elementwise((70,), dtype="bool"),
    ],
    ids=lambda workload: workload.operator,
)
def test_right_kernels_of_every_operator_pass_their_trials(bench, workload):
    leaders = {config.template: config for config in lookup.space(workload, bench.site.family)}
    results = [result for *_, result in bench.measure([Batch(workload, tuple(leaders.values()), evict=1 << 20)])]
    assert results and all(isinstance(result, float) for result in results), results


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["resnet18"], 2, "--log"),
        (["--input-shape", "1,3,8,8"], 2, "need a SOURCE"),
        (["resnet18", "--log", "a", "--time-limit", "soon"], 2, "number of seconds"),
        (["missing.onnx", "--log", "a"], 1, "there is no file"),
        (["{operator: dense}", "--log", "a"], 1, "not valid JSON"),
        (["resnet18", "--log", "a.png", "--plot", "a.png"], 1, "would replace the log"),
        ([json.dumps(DENSE.to_json()), "--log", "no/a"], 1, "cannot write the tuning log"),
    ],
)
def test_mistakes_on_the_command_line(tmp_path, monkeypatch, capfd, arguments, status, cause):
    monkeypatch.chdir(tmp_path)
    try:
        assert main(["tune", *arguments]) == status
    except SystemExit as stop:
        assert stop.code == status
    assert cause in capfd.readouterr().err and not list(tmp_path.iterdir())
