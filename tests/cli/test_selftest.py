"""`topi-intel selftest`, with planted faults."""

import dataclasses
import getpass
import json
import socket
from pathlib import Path

import pytest

from tests.support.devices import WIDE_ENGINES, fake, ip
from tests.support.tools import needs_tools
from topi_intel import registry
from topi_intel.support.processes import Child
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.tuning import building, running, selftest
from topi_intel.tuning.examples import example

FAULTS = {
    "wrong": "output_ptr[0] = 1000; return;",
    "crash": "*(volatile __global int*)8 = 0;",
    "timeout": "while (*(volatile __global int*)data_ptr != 12345) {}",
}


def planted(plan, fault):
    """The fault at the start of the plan's main kernel."""
    main = max(plan.kernels, key=lambda kernel: kernel.flops)
    head, brace, body = main.source[(start := main.source.rindex("__kernel")) :].partition("{")
    faulty = dataclasses.replace(main, source=main.source[:start] + head + brace + fault + body)
    return dataclasses.replace(plan, kernels=tuple(faulty if kernel is main else kernel for kernel in plan.kernels))


@pytest.mark.slow
@pytest.mark.parametrize("faults", [["wrong"], ["crash", "timeout"]], ids="-".join)
def test_a_fault_is_one_failed_row(command, intel_device, monkeypatch, faults):
    call, left = Child.call, list(faults)

    def planting(child, timeout, function, *args):
        if function is running.trial and left:
            args = (*args[:2], planted(args[2], FAULTS[left.pop(0)]), *args[3:])
        return call(child, timeout, function, *args)

    monkeypatch.setattr(Child, "call", planting)
    names = ["softmax", "reduce"][: len(faults)]
    status, out, error = command("selftest", *(f"--template={name}" for name in names), "--timeout", 8)
    text = Path("selftest.json").read_text()
    report = json.loads(text)
    results = [row["result"] for row in report["rows"]]
    assert (status, report["passed"]) == (1, False)
    assert results == faults + ["right"] * (len(results) - len(faults)) and results[-1] == "right"
    assert report["rows"][-1]["share_of_peak"] > 0 and report["device"]["driver"] == intel_device.driver
    assert f"[{len(results)}/{len(results)}]" in error and "not a GPU" in out
    assert not any(f'"{word}"' in text for word in (getpass.getuser(), socket.gethostname()))
    assert str(Path.cwd()) not in text


@pytest.mark.slow
def test_a_right_device_passes(command, intel_device):
    assert command("selftest", "--template", "dense", "-o", "out.json")[0] == 0
    assert [row["dtype"] for row in json.loads(Path("out.json").read_text())["rows"]] == ["float32", "float16", "int8"]


@pytest.mark.parametrize("family", [*FAMILIES.values(), cpu_family(8)], ids=lambda family: family.table)
def test_no_template_is_left_out(family):
    for template in registry.templates().values():
        if template.__module__.startswith("topi_intel.") and template.declines_family(family) is None:
            assert example(template, "float16" if template.requires else "float32", family), template.name


def test_messages_lose_their_folders():
    text = r"""in '/home/ann lee/a/b.py', C:\Users\Ann\k.cl: 3/4 of intel/xe2"""
    assert selftest._impersonal(text) == "in 'b.py', k.cl: 3/4 of intel/xe2"


def test_mistakes_are_found_before_any_work(command):
    Path("notes.json").write_text("{}")
    assert "not the result of a selftest" in command("selftest", "-o", "notes.json")[2]
    assert "unknown template 'conv'" in command("selftest", "--template", "conv")[2]
    assert "no matrix_engines" in command("selftest", "--template", "dense_dpas", "--target", "intel/gen9")[2]
    assert not Path("selftest.json").exists()


@needs_tools
def test_a_gpus_row_gets_the_estimate_of_its_timed_launches(monkeypatch):
    card = fake(**WIDE_ENGINES, ip_version=ip(20, 4), compute_units=64, threads_per_unit=8)
    monkeypatch.setattr(selftest, "find_device", lambda _: card)
    workload, config = example(registry.templates()["global_pool"], "float32", card.family)
    estimate = selftest._estimate(0, workload, building.lower(workload, config, card.family))
    row = json.loads(json.dumps(selftest.Row(workload, config, estimate=estimate).to_json()))
    assert row["estimate"]["gpu"]["name"] == "intel/arc-140v"
    assert all(each["name"].startswith("global_pool") for each in row["estimate"]["launches"])
    assert sum(each["estimated_us"] for each in row["estimate"]["launches"]) > 0
