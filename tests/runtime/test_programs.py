import dataclasses

import pytest
from numpy.testing import assert_array_equal

from tests.runtime.plans import affine, expected, sample
from topi_intel.runtime import Executor, find_device, programs


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and the list of sources that have been compiled."""
    monkeypatch.setenv("TOPI_INTEL_CACHE", str(tmp_path))
    compiled, build = [], programs._from_source
    monkeypatch.setattr(programs, "_from_source", lambda source, *rest: compiled.append(source) or build(source, *rest))
    return compiled


def run(device=None, **options):
    plan = affine()
    twice = dataclasses.replace(plan, kernels=plan.kernels * 2)
    assert_array_equal(Executor(twice, device, **options).run([sample()])[0], expected(sample()))


def test_each_source_is_built_once_for_a_driver(builds):
    run()
    run()
    assert len(builds) == 2
    run(dataclasses.replace(find_device(), driver="a later one"))
    assert len(builds) == 4


@pytest.mark.parametrize("device", ["intel_device", "pocl"])
@pytest.mark.parametrize("damage", ["cut and emptied", "flipped and swapped"])
def test_damaged_entries_are_rebuilt(builds, request, device, damage):
    device = request.getfixturevalue(device)
    run(device)
    first, second = programs.cache_folder().iterdir()
    whole = first.read_bytes()
    if damage == "cut and emptied":
        first.write_bytes(whole[: len(whole) // 2])
        second.write_bytes(b"")
    else:
        first.write_bytes(whole[:99] + bytes([whole[99] ^ 1]) + whole[100:])
        second.write_bytes(whole)
    run(device)
    run(device)
    assert len(builds) == 4


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOPI_INTEL_CACHE", str(tmp_path / "file" / "cache"))
    run()


def test_the_cache_can_be_left_out(builds, tmp_path):
    run(cache=False)
    assert len(builds) == 2
    assert not list(tmp_path.iterdir())
