"""Settings and fixtures for the whole suite."""

import contextlib
import os

import pytest

from tests.support.tools import oclgrind  # noqa: F401
from tests.support.tvm_build import host  # noqa: F401
from topi_intel.cli import main
from topi_intel.runtime import list_devices
from topi_intel.support import cache


@pytest.fixture(scope="session", autouse=True)
def _shared_cache(request, tmp_path_factory):
    """One cache for all workers and runs, apart from the user's. `pytest --cache-clear` empties it."""
    kept = getattr(request.config, "cache", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOPI_INTEL_CACHE", str(kept.mkdir("topi-intel") if kept else tmp_path_factory.mktemp("cache")))
        patch.setenv("TOPI_INTEL_CACHE_MB", "1000")
        yield


@pytest.fixture(autouse=True)
def _patches_take_effect(request):
    """A cache's key cannot see a patched compiler, so tests that may patch it compile anew."""
    patches = "monkeypatch" in request.fixturenames and "own_cache" not in request.fixturenames
    with cache.bypassed() if patches else contextlib.nullcontext():
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TOPI_INTEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs `topi-intel` in an empty folder; gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


def _first(wanted, reason):
    return next(filter(wanted, list_devices()), None) or pytest.skip(reason)


@pytest.fixture(scope="session")
def intel_device():
    """A device with Intel's sub-groups."""
    return _first(lambda device: device.has_sub_groups, "needs an Intel GPU or the cpu extra")


@pytest.fixture(scope="session")
def pocl():
    """A device without sub-groups."""
    return _first(lambda device: device.platform == "Portable Computing Language", "needs pocl-opencl-icd")


def _fail_skip_in_ci(report):
    """CI installs every tool, so a skip there is a test that has silently stopped running."""
    if os.environ.get("TOPI_INTEL_NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))
