"""What Intel's GPU compiler makes of float16 and int8 kernels."""

import re

import pytest

from tests.support.tools import needs_tools
from topi_intel.analysis import gpu_compiler
from topi_intel.workloads import Conv2d, Dense

pytestmark = needs_tools

LAYERS = {
    "3x3": lambda **fields: Conv2d((1, 128, 28, 28), (128, 128, 3, 3), padding=1, **fields),
    "1x1": lambda **fields: Conv2d((1, 1024, 14, 14), (256, 1024, 1, 1), **fields),
    "first": lambda **fields: Conv2d((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3, **fields),
    "depthwise": lambda **fields: Conv2d((1, 96, 28, 28), (96, 1, 3, 3), padding=1, groups=96, **fields),
    "dense": lambda **fields: Dense((64, 512), (1000, 512), **fields),
}
TYPES = {"float16": dict(dtype="float16"), "int8": dict(dtype="int8"), "uint8": dict(dtype="uint8", asymmetric=True)}
CASES = [
    pytest.param(
        layer, dtype, target, marks=[pytest.mark.slow] * ((layer, target) != ("1x1", "intel/xe-lp") or dtype == "uint8")
    )
    for layer in LAYERS
    for dtype in TYPES
    for target in ("intel/xe-lp", "intel/xe-lpg")
]


@pytest.mark.parametrize(("layer", "dtype", "target"), CASES)
def test_the_main_loop_multiplies_in_the_narrow_type(layer, dtype, target):
    (kernel,) = (k for k in gpu_compiler.report(LAYERS[layer](**TYPES[dtype]), target=target).kernels if k.flops)
    assert not kernel.spills and not kernel.scratch
    narrow = re.findall(r"\bmad \(\S+ +\S+:hf" if dtype == "float16" else r"\bdp4a\b", kernel.assembly)
    written = kernel.source.count("fma(" if dtype == "float16" else f"ti_dot_{dtype}(") - (dtype != "float16")
    assert len(narrow) >= (0.5 if dtype == "uint8" else 1) * written > 0  # Sums for the zero points may be shared.
    assert layer == "depthwise" or kernel.multiply_add_share > 0.3  # That one is mostly loads.


@pytest.mark.parametrize("target", ["intel/xe-lp", pytest.param("intel/xe-lpg", marks=pytest.mark.slow)])
def test_bytes_have_tiles_of_their_own(target):
    report = gpu_compiler.report(Conv2d((1, 256, 56, 56), (128, 256, 1, 1), dtype="uint8"), target=target)
    assert report.multiply_add_share >= 0.7 and not any(kernel.spills for kernel in report.kernels)
