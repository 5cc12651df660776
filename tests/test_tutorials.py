"""The notebooks run, and are saved with their outputs."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from topi_intel import Error
from topi_intel.analysis import ocloc

FOLDER = Path(__file__).resolve().parent.parent / "tutorials"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def code_of(path):
    return "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")


def assert_executed(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_with_outputs(path):
    assert_executed(path)
    assert f"({path.name})" in (FOLDER / "README.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.torch] * ("import torch" in code_of(path)), id=path.stem)
        for path in NOTEBOOKS
    ],
)
def test_executes(path, tmp_path, intel_device):
    code = code_of(path)
    if "import torch" in code and not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        pytest.skip("needs torch and onnxscript")
    if "gpu_compiler" in code:
        try:
            ocloc.find("bmg" if "intel/xe2" in code else "tgllp")
        except Error as error:
            pytest.skip(str(error))
    copy = shutil.copy(path, tmp_path)
    result = subprocess.run([sys.executable, FOLDER / "execute.py", copy], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert_executed(copy)
