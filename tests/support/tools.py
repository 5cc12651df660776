"""Intel's GPU compilers and Oclgrind, which tests may need."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import topi_intel
from topi_intel.analysis import ocloc

GPUS = ["intel/gen9", "intel/xe-lp", "intel/xe-hpg", "intel/xe2", "intel/xe-lpg", "intel/xe3"]


def knows(device):
    try:
        return bool(ocloc.find(device))
    except topi_intel.Error:
        return False


needs_tools = pytest.mark.skipif(
    not (knows("skl") and knows("ptl") and shutil.which("iga64")), reason="needs both GPU compilers: see docs/gpus.md"
)
SIMULATE = """
import numpy as np, topi_intel
model = topi_intel.load("model.tpi", device="oclgrind")
np.save("output.npy", model.run(dict(np.load("inputs.npz")))[0])
"""


@pytest.fixture
def oclgrind(tmp_path, monkeypatch):
    """Runs a model in the simulator. Gives its first output, and what Oclgrind found, for it exits with 0 anyway."""
    if shutil.which("oclgrind") is None:
        pytest.skip("needs oclgrind")
    monkeypatch.setenv("TOPI_INTEL_CACHE", str(tmp_path))

    def run(model, inputs):
        model.save(tmp_path / "model.tpi")
        np.savez(tmp_path / "inputs.npz", **inputs)
        options = ["--data-races", "--uniform-writes", "--max-errors", "5", "--num-threads", "1", "--log", "found"]
        subprocess.run(["oclgrind", *options, sys.executable, "-c", SIMULATE], cwd=tmp_path, check=True)
        return np.load(tmp_path / "output.npy"), (tmp_path / "found").read_text()

    return run
