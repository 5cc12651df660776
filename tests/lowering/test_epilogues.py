"""On a GPU, an epilogue reads its operands once and before any store, and takes the sum as float32."""

import re

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import parsed
from tests.support.models import normal, reference


@pytest.mark.parametrize("target", ["intel/xe-lp", "intel/xe2"])
def test_bias_and_residual_are_read_before_the_first_store(target, intel_device):
    text = "(float[1,32,30,30] x) => (y) { h = Conv(x, w, b) s = Add(h, x) y = Relu(s) }"
    network, feeds = parsed(text, w=normal(32, 32, 1, 1) / 6, b=normal(32)), {"x": normal(1, 32, 30, 30)}
    model = topi_intel.compile(network, target=target, device=intel_device, precision="float16", check=False)
    (source,) = (kernel.source for kernel in model.kernels if kernel.name.startswith("conv2d"))
    accesses = re.findall(r"ti_(read|write)_\w+\(", source[source.rindex("__kernel") :])
    assert "read" not in accesses[accesses.index("write") :]
    (expected,) = reference(network, feeds)
    np.testing.assert_allclose(model.run(feeds)[0], expected, atol=1e-2 * expected.max())


def test_a_sum_past_the_range_of_half_reaches_its_epilogue(intel_device):
    network = parsed(
        "(float[512,512] x) => (y) { h = MatMul(x, w) y = Sqrt(h) }", w=np.full((512, 512), 16, np.float32)
    )
    model = topi_intel.compile(network, target="intel/xe-lp", device=intel_device, precision="float16")
    (result,) = model.run([np.full((512, 512), 16, np.float32)])
    np.testing.assert_allclose(result, np.sqrt(512 * 256), rtol=1e-3)
