import dataclasses
import json
import re

import numpy as np
import pytest

from tests.support.plans import affine
from topi_intel import Error, Model
from topi_intel.analysis import KernelTime, Profile, Roofline, measure_roofline, plot_roofline, profile_model, roofline
from topi_intel.runtime import Executor, Kernel, Plan, find_device
from topi_intel.runtime.plan import Port, View


@pytest.fixture
def profile():
    """Invented times, to check the arithmetic and the layout."""
    first, second = affine().kernels
    first = dataclasses.replace(first, name="a\x1b[2J\nb", flops=3_000_000, config={"template": r"$\nothing$"})
    kernels = (KernelTime(first, 2e-5), KernelTime(dataclasses.replace(second, flops=0), 1e-5))
    return Profile(find_device(), "intel/portable", (0.003, 0.001, 0.002), kernels, Roofline(100, 10))


def test_table(profile):
    text = str(profile)
    assert re.search(r"0 +a\\x1b\[2J\\nb +0\.020 +150\.0 +150% +hand-written", text)
    assert re.search(r"1 +add +0\.010 +- +- +hand-written", text)
    for part in ("Winograd", "2.00 ms", "fastest 1.00 ms", profile.device.label):
        assert part in text


def test_report(profile):
    report = json.loads(json.dumps(profile.report()))
    assert (report["latency_ms"], report["device"]["driver"]) == (2, profile.device.driver)
    assert [kernel["share_of_peak"] for kernel in report["kernels"]] == pytest.approx([1.5, 0])


def test_plot(profile, tmp_path):
    (axes,) = plot_roofline(profile, tmp_path / "roofline.png").axes
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")
    np.testing.assert_allclose(axes.collections[0].get_offsets(), [[3_000_000 / 768, 150]])
    np.testing.assert_allclose(axes.lines[0].get_xydata()[:2], [[5, 50], [10, 100]])
    assert axes.get_title() == profile.device.label
    with pytest.raises(Error, match="format"):
        plot_roofline(profile, tmp_path / "roofline.txt")


def test_a_real_profile():
    profile = profile_model(Model(affine()), repeats=3)
    assert len(profile.latencies) == 3
    assert [(entry.kernel.name, entry.seconds > 0) for entry in profile.kernels] == [("multiply", True), ("add", True)]
    assert profile.roofline == measure_roofline()
    assert profile.roofline.peak_gflops > 0 and profile.roofline.bandwidth_gbs > 0


@pytest.mark.parametrize("accumulators, width", [(6, 1), (4, 8)])
def test_the_peak_probe_does_the_work_that_it_is_credited_with(accumulators, width):
    settings, out = View(0, 0, 12), View(1, 0, 4 * 16 * width)
    source = roofline._multiply_adds("probe", find_device(), accumulators, width)
    kernels = (Kernel("probe", source, 0, "hand-written", (settings, out), (16,), (16,)),)
    ports = [(Port("", (view.size // 4,), "float32", "float32", view),) for view in (settings, out)]
    executor = Executor(Plan("probe", (), (settings.size, out.size), {}, *ports, kernels))
    # With a = b = 1, each multiply-add adds one to the sum.
    steps = 96
    before, after = (executor.run([[count, 1, 1]])[0].sum() for count in (0, steps))
    assert after - before == steps * roofline._UNROLL * 16


def test_kernels_with_dpas_are_held_against_the_engines(profile):
    sources = ["x = a * b;", *(roofline.engine_probe(dtype, 16) for dtype in ("float16", "int8"))]
    kernels = tuple(KernelTime(dataclasses.replace(profile.kernels[0].kernel, source=s), 2e-5) for s in sources)
    for peaks, shares in {(): [1.5] * 3, (750, 1500): [1.5, 0.2, 0.1]}.items():
        changed = dataclasses.replace(profile, kernels=kernels, roofline=Roofline(100, 10, *peaks))
        assert [changed.share_of_peak(entry) for entry in kernels] == pytest.approx(shares)
        assert ("1500 GOP/s in int8" in str(changed)) == bool(peaks)
        assert len(plot_roofline(changed).axes[0].lines) == 1 + len(peaks)
