import math

import numpy as np
import pytest
from tvm import tirx

import topi_intel

SPECIAL = [0, -0.0, 1e-30, 88.7, 88.75, 1e30, -1e30, -200, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(("name", "exact"), [("exp", np.exp), ("tanh", np.tanh), ("erf", np.vectorize(math.erf))])
def test_in_line_functions(name, exact, intel_device):
    x = np.concatenate([np.linspace(-86, 88, 5000), np.linspace(-10, 10, 5000), SPECIAL]).astype(np.float32)
    workload = topi_intel.workloads.Elementwise(x.shape)
    model = topi_intel.compile(workload, target="intel/cpu", device=intel_device, epilogue=getattr(tirx, name))
    assert f"ti_{name}(" in model.kernels[0].source
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    (result,) = model.run([x])
    np.testing.assert_allclose(result, expected, rtol=4e-7)
    np.testing.assert_array_equal(result[-6:], expected[-6:])


@pytest.mark.parametrize("name", ["swish", "gelu", "tanh", "elu"])
def test_a_gpu_takes_native_functions_only_where_it_stores_halves(name, intel_device):
    """Over every half, they stay within one rounding of the float32 kernel's result."""
    x, formula = np.arange(2**16, dtype=np.uint16).view(np.float16), getattr(topi_intel.compute.activations, name)
    results = {}
    for dtype in ("float16", "float32"):
        workload = topi_intel.workloads.Elementwise(x.shape, dtype=dtype)
        model = topi_intel.compile(workload, target="intel/xe2", device=intel_device, epilogue=formula)
        assert ("ti_native_" in model.kernels[0].source) == (dtype == "float16")
        (results[dtype],) = model.run([x.astype(dtype)])
    np.testing.assert_allclose(results["float16"], results["float32"], rtol=2**-10, atol=2**-19)
