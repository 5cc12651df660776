"""Each template in float16, against numpy in float64."""

import numpy as np
import pytest

import topi_intel
from tests.support.samples import reference
from topi_intel.compute import activations
from topi_intel.workloads import Conv2d, Conv2dTranspose, Dense, Elementwise, GlobalPool, Matmul, Pool2d, Softmax

CASES = {
    "first": (Conv2d((1, 3, 9, 9), (20, 3, 7, 7), stride=2, padding=3), dict(template="conv2d_first", pixels=2)),
    "rows": (Conv2d((1, 40, 5, 7), (24, 40, 3, 3), padding=1), dict(template="conv2d_rows", pixels=2)),
    "long rows": (Conv2d((1, 32, 5, 5), (16, 32, 5, 5), padding=2), dict(template="conv2d_rows", pixels=2, split=2)),
    "pixels": (Conv2d((2, 360, 3, 3), (17, 360, 1, 1)), dict(template="conv2d_pixels", pixels=2, share="line")),
    "phases": (Conv2dTranspose((1, 20, 3, 3), (20, 16, 4, 4), stride=2, padding=1), None),
    "depthwise": (Conv2d((1, 20, 6, 6), (20, 1, 3, 3), padding=1, groups=20), None),
    "dense": (Dense((3, 1001), (35, 1001)), None),
    "matmul": (Matmul((2, 5, 19), (19, 21)), None),
    "max pool": (Pool2d((1, 20, 6, 6), 3, stride=2, padding=1), None),
    "average pool": (Pool2d((1, 20, 6, 6), 3, "avg", padding=1), None),
    "global pool": (GlobalPool((1, 20, 6, 6)), None),
    "softmax": (Softmax((3, 37)), None),
    "elementwise": (Elementwise((3, 37)), None),
}


def check(workload, inputs=None, tolerance=4e-3, **options):
    random = np.random.default_rng(0)
    inputs = inputs or {name: random.standard_normal(shape, np.float32) for name, shape in workload.inputs.items()}
    model = topi_intel.compile(workload, precision="float16", **options)
    (result,), expected = model.run(inputs), reference(workload, inputs)
    assert result.dtype == np.float32 and all("half" in kernel.source for kernel in model.kernels)
    expected = np.maximum(expected, 0) if "epilogue" in options else expected
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    return model


@pytest.mark.parametrize("name", CASES)
def test_template(name, intel_device):
    workload, config = CASES[name]
    check(workload, config=config, device=intel_device)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["intel/xe-lp", "intel/portable"])
def test_template_for_other_targets(name, target, intel_device):
    check(CASES[name][0], target=target, device=intel_device, epilogue=activations.relu)


@pytest.mark.parametrize(
    "workload",
    [
        Dense((1, 8192), (16, 8192)),
        Conv2d((1, 16, 1, 200), (16, 16, 1, 200)),
        GlobalPool((1, 16, 96, 96)),
        Pool2d((1, 16, 64, 64), 64, "avg"),
    ],
    ids=str,
)
def test_a_long_sum_does_not_stall(workload, intel_device):
    """In float16, 2048 + 1 is 2048."""
    check(
        workload, {name: np.ones(shape, np.float32) for name, shape in workload.inputs.items()}, 0, device=intel_device
    )


def test_short_block_moves_are_aligned():
    """Rows of 21 halves start on 2 bytes, where a block read needs 4 and a block write 16."""
    aligned, odd = (
        topi_intel.compile(Matmul((4, size), (size, size), "float16"), target="intel/xe-lp").kernels[0].source
        for size in (32, 21)
    )
    assert "block_read_us" in aligned and "block_write_us" in aligned
    assert "block_write" not in odd


def test_winograd_declines():
    reasons = topi_intel.declined(Conv2d((1, 64, 28, 28), (64, 64, 3, 3), padding=1, dtype="float16"))
    assert "float16" in reasons["conv2d_winograd"] or "float32" in reasons["conv2d_winograd"]
