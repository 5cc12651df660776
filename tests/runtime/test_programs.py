import dataclasses

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi_intel
from tests.support.plans import WHOLE, affine, expected, kernel, sample
from topi_intel import Error
from topi_intel.runtime import Executor, binaries, bundles, find_device, programs
from topi_intel.support import cache
from topi_intel.support.processes import Pool


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and the list of sources that have been compiled."""
    monkeypatch.setenv("TOPI_INTEL_CACHE", str(tmp_path))
    compiled, build = [], binaries.built

    def spy(device, *contents):
        compiled.extend(content for content in contents if isinstance(content, str))
        return build(device, *contents)

    monkeypatch.setattr(binaries, "built", spy)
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
    first, second = cache.BINARIES.folder.iterdir()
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


@pytest.fixture
def eager_builders(monkeypatch):
    """After the first two sources, one builder is started and is left to take all that it will."""
    submit = Pool.submit

    def submit_and_wait(self, *arguments):
        future = submit(self, *arguments)
        future.exception(60)
        return future

    monkeypatch.setattr(Pool, "submit", submit_and_wait)
    monkeypatch.setattr(programs, "_WORTH_SHARING_SECONDS", 0)
    monkeypatch.setattr(programs, "cores", lambda: 2)
    children = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(children)


def run_chain(device, last="y[i] *= 2;"):
    more = [kernel(f"k{n}", "__global float* y", body, WHOLE[3:]) for n, body in enumerate(["y[i] += 1;", last])]
    plan = dataclasses.replace(affine(), kernels=(*affine().kernels, *more))
    assert_array_equal(Executor(plan, device).run([sample()])[0], (expected(sample()) + 1) * 2)


def test_other_processes_share_the_compiling_and_fill_the_cache(builds, eager_builders, intel_device):
    run_chain(intel_device)
    run_chain(intel_device)
    assert len(builds) == 2


def test_a_builder_that_finds_another_driver_does_nothing(builds, eager_builders, intel_device):
    run_chain(dataclasses.replace(intel_device, driver="another"))
    assert len(builds) == 4


def test_a_source_that_a_builder_fails_on_gets_the_usual_error(builds, eager_builders, intel_device):
    with pytest.raises(Error, match="(?s)rejected a kernel.*nowhere"):
        run_chain(intel_device, "y[i] = nowhere;")


def test_what_is_offered_ahead_is_not_built_again(builds, eager_builders, intel_device, monkeypatch):
    monkeypatch.setattr(programs, "_WORTH_SHARING_SOURCES", 2)
    builders = programs.Builders(intel_device)
    for each in affine().kernels:
        builders.offer(each.source)
    builders.leave()
    run(intel_device)
    assert not builds


def generated(name, addend):
    """Adds a number through a macro and a function, whose names every such kernel has."""
    made = kernel(name, "__global float* y", "y[i] = ti_more(y[i]);", WHOLE[3:])
    prelude = f"#define ADDEND {addend}\nstatic inline float ti_more(float x) {{ return x + ADDEND; }}\n"
    return dataclasses.replace(made, source=f"// Function: {name}\n{prelude}{made.source}")


def run_generated(device, addends):
    more = [generated(name, addend) for name, addend in addends]
    plan = dataclasses.replace(affine(), kernels=(*affine().kernels, *more))
    (result,) = Executor(plan, device).run([sample()])
    assert_allclose(result, expected(sample()) + sum(addend for _, addend in addends), rtol=1e-6)


@pytest.fixture
def cpu(intel_device, monkeypatch):
    monkeypatch.setattr(programs, "cores", lambda: 1)
    return dataclasses.replace(intel_device, kind="cpu")


def test_kernels_share_programs_and_each_is_found_again_alone(builds, cpu):
    addends = [(f"k{n}", n) for n in range(10)]
    run_generated(cpu, addends)
    assert [source.count("// Function") for source in builds] == [5, 5, 0, 0]
    run_generated(cpu, [addends[3], ("new", 20), addends[8]])
    assert builds[4:] == [generated("new", 20).source]


def test_a_bundle_that_has_left_the_cache_is_built_again(builds, cpu):
    run_generated(cpu, [("a", 1), ("b", 2)])
    for entry in cache.BINARIES.entries():
        if entry.size > 1000:
            entry.path.unlink()
    run_generated(cpu, [("a", 1), ("b", 2)])
    assert builds[3:] == builds[:3]


def test_namesakes_and_faults_get_programs_of_their_own(builds, cpu):
    run_generated(cpu, [("same", 1), ("same", 2)])
    with pytest.raises(Error, match="(?s)rejected a kernel.*:3:.*nowhere"):
        run_generated(cpu, [("right", 1), ("wrong", "nowhere")])


def test_a_gpu_gets_no_bundle(cpu):
    sources = [generated(name, 1).source for name in "abc"]
    assert bundles.bundled(sources, dataclasses.replace(cpu, kind="gpu")) == [(source,) for source in sources]


@pytest.mark.parametrize(("dtype", "target"), [("float32", None), ("int8", None), ("float16", "intel/xe2")])
def test_every_prelude_can_be_bundled(cpu, dtype, target):
    epilogue = topi_intel.compute.activations.sigmoid if np.dtype(dtype).kind == "f" else None
    layers = [topi_intel.workloads.Conv2d((1, 32, 6, 6), (n, 32, 3, 3), padding=1, dtype=dtype) for n in (16, 32)]
    kernels = [k for layer in layers for k in topi_intel.compile(layer, epilogue=epilogue, target=target).kernels]
    program = binaries.built(cpu, bundles.joined(tuple({k.source: None for k in kernels})))
    assert {each.function_name for each in program.all_kernels()} == {k.name for k in kernels}
