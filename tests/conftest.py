"""Settings and fixtures for the whole suite."""

import os

import pytest

from topi_intel.runtime import list_devices


@pytest.fixture(scope="session", autouse=True)
def _binary_cache(tmp_path_factory):
    """Keeps the tests' kernels out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOPI_INTEL_CACHE", str(tmp_path_factory.mktemp("binaries")))
        yield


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
