"""The commands on saved models, which need no compiler."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.plans import WHOLE, affine, expected, port, sample
from topi_intel import Model
from topi_intel.runtime import devices, find_device, list_devices


@pytest.fixture(autouse=True)
def files(command):
    Model(affine()).save("net.tpi")
    np.save("x.npy", sample())
    np.savez("x.npz", x=sample().astype(np.float64))
    np.savez("z.npz", z=sample())
    np.save("objects.npy", np.array([{}]))
    Path("cut.npz").write_bytes(Path("x.npz").read_bytes()[:100])
    Path("cut.tpi").write_bytes(Path("net.tpi").read_bytes()[:-100])


def test_devices(command):
    status, out, _ = command("devices")
    assert status == 0 and len(out.splitlines()) == 1 + len(list_devices())
    (default,) = (entry for entry in json.loads(command("devices", "--json")[1]) if entry["default"])
    assert (default["name"], default["target"]) == (find_device().name, find_device().family.name)


@pytest.mark.parametrize("arguments", [["devices"], ["run", "resnet18"], ["bench", "net.tpi"]])
def test_no_device(command, monkeypatch, arguments):
    monkeypatch.setattr(devices, "_all_devices", tuple)
    status, out, err = command(*arguments)
    assert (status, out) == (1, "") and "no OpenCL device found" in err


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_run_from_file_to_file(command, name):
    status, out, _ = command("run", "net.tpi", "--input", name, "--output", "y.npy")
    assert status == 0 and find_device().label in out
    assert_array_equal(np.load("y.npy"), expected(sample()))


def test_run_without_input_is_seeded_and_knows_a_saved_model_by_its_contents(command):
    Path("net.tpi").rename("net")
    (output,) = json.loads(command("run", "net", "--json")[1])["outputs"]
    assert (output["name"], output["shape"], output["max"]) == ("y", [4, 16], expected(sample()).max())


def test_json_stays_valid_when_outputs_are_not_finite(command):
    np.save("x.npy", np.full((4, 16), np.nan))
    (output,) = json.loads(command("run", "net.tpi", "--input", "x.npy", "--json")[1])["outputs"]
    assert (output["mean"], output["not_finite"]) == (None, 64)


def test_names_stay_text(command):
    names = ["file", "../a/b", "[red]\x1b[2J\nвыход"]
    Model(dataclasses.replace(affine(), outputs=tuple(port(name, WHOLE[3]) for name in names))).save("net.tpi")
    status, out, _ = command("run", "net.tpi", "-o", "y.npz")
    assert status == 0 and r"[red]\x1b[2J\nвыход" in out
    with np.load("y.npz") as written:
        assert written.files == names
        assert_array_equal(written[names[2]], expected(sample()))
    status, _, err = command("run", "net.tpi", "-o", "y.npy")
    assert status == 1 and "3 outputs" in err


def test_bench(command):
    status, out, _ = command("bench", "net.tpi", "--repeats", 2, "--roofline", "plot.svg")
    assert status == 0 and "GFLOP/s" in out and find_device().label in out
    assert "<svg" in Path("plot.svg").read_text()
    report = json.loads(command("bench", "net.tpi", "--repeats", 2, "--json")[1])
    assert (report["device"]["driver"], report["target"], report["runs"]) == (find_device().driver, "intel/portable", 2)
    assert [kernel["name"] for kernel in report["kernels"] if kernel["time_ms"] > 0] == ["multiply", "add"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run absent.tpi", "cannot read 'absent.tpi'"),
        ("bench cut.tpi", "cut off"),
        ("run net.tpi --device nothing", "no OpenCL device matches 'nothing'"),
        ("run net.tpi --input absent.npy", "cannot read 'absent.npy'"),
        ("run net.tpi --input cut.npz", "not a whole"),
        ("run net.tpi --input objects.npy", "of numbers"),
        ("run net.tpi --input z.npz", "unknown input 'z'"),
        ("run net.tpi --image x.npy", "cannot read the picture"),
        ("run net.tpi --output absent/y.npy", "folder does not exist"),
        ("run net.tpi --output y.txt", ".npy"),
        ("run net.tpi --input x.npy --output x.npy", "would destroy"),
        ("run net.tpi --precision float16", "--precision can have no effect"),
        ("compile net.tpi -o again.tpi", "already compiled"),
        ("bench net.tpi --roofline plot.txt", ".png"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(command, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("topi-intel: error: ")) == (1, "", 1)
    assert message in err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "arguments",
    ["", "run", "compile resnet18", "run a --image b --image c", "run a --input-shape x=1,-3", "bench a --repeats 0"],
)
def test_wrong_usage(command, arguments):
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "") and "usage:" in err


def test_as_a_module():
    result = subprocess.run([sys.executable, "-m", "topi_intel", "run", "absent.tpi"], capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
