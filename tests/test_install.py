"""The package as users get it: built from an sdist, installed elsewhere, and run from another folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parent.parent


def call(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OCL_ICD_FILENAMES")}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel and only what `cpu` asks for, so that an undeclared need shows."""
    folder = tmp_path_factory.mktemp("install")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, folder / "checkout", ignore=litter)
    call(sys.executable, "-m", "build", "--outdir", "dist", "checkout", folder=folder)
    shutil.rmtree(folder / "checkout")
    (wheel,) = folder.glob("dist/*.whl")
    call(sys.executable, "-m", "venv", "venv", folder=folder)
    call(folder / "venv/bin/pip", "install", "--no-compile", f"topi-intel[cpu] @ {wheel.as_uri()}", folder=folder)
    yield lambda program, *arguments: call(folder / "venv/bin" / program, *arguments, folder=folder)
    shutil.rmtree(folder)


def test_runs_resnet18(installed):
    (output,) = json.loads(installed("topi-intel", "run", "resnet18", "--json"))["outputs"]
    assert (output["shape"], output["not_finite"]) == ([1, 1000], 0)
    assert output["min"] < output["max"]


def test_tunes_one_workload_and_tidies_its_log(installed):
    dense = json.dumps({"operator": "dense", "data": [8, 64], "weight": [32, 64]})
    installed("topi-intel", "tune", dense, "--log", "all.jsonl", "--trials", "2")
    installed("topi-intel", "log", "prune", "all.jsonl", "-o", "small.jsonl")
    (device,) = json.loads(installed("topi-intel", "log", "show", "small.jsonl", "--json"))["devices"]
    assert [each["trials"] for each in device["workloads"]] == [2]
    assert "tuned" in installed("topi-intel", "bench", dense, "--log", "small.jsonl", "--repeats", "1")


def test_selftest_passes(installed):
    report = json.loads(installed("topi-intel", "selftest", "--template", "byte_range", "--json"))
    assert [row["result"] for row in report["rows"]] == ["right"]


@pytest.mark.parametrize("name", ["schedules", "tuning_logs"])
def test_data_is_shipped(installed, name):
    folder = Path(
        installed("python", "-c", f"from topi_intel.support.paths import *; print(data_folder({name!r}))").strip()
    )
    assert folder.parent.name == "topi_intel" and "site-packages" in folder.parts
    shipped, ours = ({path.name: path.read_bytes() for path in f.glob("*")} for f in (folder, ROOT / name))
    assert shipped == ours


def test_importing_tvm_registers_the_target(installed):
    assert "intel_graphics" in installed("python", "-c", "import tvm; print(tvm.target.Target('intel_graphics').keys)")


def test_every_module_imports(installed):
    script = """
import importlib, pkgutil, topi_intel
for module in pkgutil.walk_packages(topi_intel.__path__, "topi_intel."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:  # The `torch` extra is not installed.
        assert error.name == "torch" and module.name.startswith("topi_intel.pytorch."), error
    print(module.name)
"""
    files = (path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("topi_intel/**/*.py"))
    modules = {".".join(path.parts).removesuffix(".__init__") for path in files} - {"topi_intel"}
    assert set(installed("python", "-c", script).split()) == modules
