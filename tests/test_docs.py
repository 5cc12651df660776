"""The manual stays true: its examples run, its links lead somewhere, and its reference leaves nothing out."""

import dataclasses
import importlib.util
import inspect
import re
import subprocess
import sys

import nbformat
import pytest

import topi_intel
from tests.support.manual import FENCE, ROOT, script
from topi_intel import registry

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/*.md")])


def each(pages, marks=lambda page: ()):
    cases = [pytest.param(page, marks=marks(page), id=page.relative_to(ROOT).as_posix()) for page in pages]
    return pytest.mark.parametrize("page", cases)


def optional_imports(page):
    return re.findall(r"^import (torch|transformers)$", script(page), re.MULTILINE)


def prose(page):
    if page.suffix == ".ipynb":
        return "\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, *sorted(ROOT.glob("tutorials/*.ipynb"))])
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.slow
@each([page for page in PAGES if script(page)], lambda page: [pytest.mark.torch] * bool(optional_imports(page)))
def test_examples_run(page, tmp_path):
    for package in optional_imports(page):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"the example needs {package}")
    program, folder = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    program.write_text(script(page), "utf-8")
    folder.mkdir()
    result = subprocess.run([sys.executable, program], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_the_reference_names_everything():
    modules = [getattr(topi_intel, name) for name in ("compute", "onnx_backend", "operators", "passes", "workloads")]
    names = {name for module in (topi_intel, topi_intel.compute.activations, *modules) for name in module.__all__}
    members = [getattr(topi_intel, name) for name in topi_intel.__all__]
    names.update(
        name for member in members if inspect.isfunction(member) for name in inspect.signature(member).parameters
    )
    classes = [template.config for template in registry.templates().values()]
    classes += [getattr(topi_intel.workloads, name) for name in topi_intel.workloads.__all__]
    names.update(registry.templates(), (field.name for kind in classes for field in dataclasses.fields(kind)))
    code = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs/api.md")))
    assert not names - set(re.findall(r"\w+", code))
