"""Small plans written by hand, to test the runtime apart from the compiler."""

import math

import numpy as np

from topi_intel.runtime.plan import Kernel, Plan, Port, View

SIZE = 64
WHOLE = [View(index, 0, 4 * SIZE) for index in range(4)]
WEIGHTS = np.linspace(-2, 2, SIZE, dtype=np.float32)


def kernel(name, parameters, body, args, items=SIZE, group=16):
    source = f"__kernel void {name}({parameters}) {{ int i = get_global_id(0); {body} }}"
    return Kernel(name, source, items, "hand-written", tuple(args), (items,), (group,))


def binary(name, operator, args, items=SIZE):
    parameters = "__global float* a, __global float* b, __global float* out"
    return kernel(name, parameters, f"out[i] = a[i] {operator} b[i];", args, items)


def port(name, view, shape=(4, 16), dtype="float32", stored=None):
    return Port(name, shape, dtype, stored or dtype, view)


def affine():
    """y = x * WEIGHTS + x, through a workspace."""
    x, weights, product, y = WHOLE
    kernels = (binary("multiply", "*", (x, weights, product)), binary("add", "+", (product, x, y)))
    return Plan("intel/portable", (), (4 * SIZE,) * 4, {1: WEIGHTS}, (port("x", x),), (port("y", y),), kernels)


def expected(x):
    return x * WEIGHTS.reshape(4, 16) + x


def sample(seed=0):
    return np.random.default_rng(seed).standard_normal((4, 16), np.float32)


def identity(shape, dtype, stored=None):
    """The output is the input itself."""
    view = View(0, 0, math.prod(shape) * np.dtype(stored or dtype).itemsize)
    x, y = (port(name, view, shape, dtype, stored) for name in "xy")
    return Plan("intel/portable", (), (view.size,), {}, (x,), (y,), ())
