"""Modules for `tvm.compile`, and their results on the host."""

import numpy as np
import pytest
import tvm
from tvm import relax

from topi_intel.runtime import list_devices


@pytest.fixture(scope="module")
def host():
    """A device that has sub-groups and can use the host's pointers."""
    found = (device for device in list_devices() if device.family.name == "intel/cpu")
    return next(found, None) or pytest.skip("needs the cpu extra")


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def module_of(**functions):
    """Each function is given as (its parameters' shapes or types, its body as a function of the builder and them)."""
    builder = relax.BlockBuilder()
    for name, (shapes, body) in functions.items():
        types = [shape if isinstance(shape, tvm.ir.Type) else relax.TensorType(shape, "float32") for shape in shapes]
        params = [relax.Var(f"x{index}", ty) for index, ty in enumerate(types)]
        with builder.function(name, params):
            builder.emit_func_output(builder.emit(body(builder, *params)))
    return builder.get()
