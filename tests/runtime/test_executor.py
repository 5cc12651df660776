import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import topi_intel
from tests.support.compiled import agrees
from tests.support.models import make_model, node, normal
from tests.support.plans import SIZE, WEIGHTS, WHOLE, affine, binary, expected, kernel, sample
from topi_intel import Error
from topi_intel.runtime import Executor, check_limits, find_device
from topi_intel.runtime.plan import View

X, W, PRODUCT, Y = WHOLE


def with_kernels(*kernels):
    return dataclasses.replace(affine(), kernels=kernels)


def upper(view):
    return View(view.buffer, 128, 128)


@pytest.mark.parametrize("guard", [False, True])
def test_views_with_offsets_and_poison_for_what_is_left(guard):
    plan = with_kernels(binary("add", "+", (X, upper(W), upper(Y)), items=32))
    output = Executor(plan, poison=True, guard=guard).run([sample()])[0].ravel()
    assert np.isnan(output[:32]).all()
    assert_array_equal(output[32:], sample().ravel()[:32] + WEIGHTS[32:])


def test_poison_is_renewed_for_each_run():
    executor = Executor(with_kernels(*reversed(affine().kernels)), poison=True)
    for _ in range(2):
        assert np.isnan(executor.run([sample()])[0]).all()


@pytest.mark.parametrize("shift, damaged", [(0, []), (1, [3]), (-1, [3])])
def test_guard_bands_show_a_stray_write(shift, damaged):
    executor = Executor(with_kernels(kernel("fill", "__global float* y", f"y[i + {shift}] = 1;", (Y,))), guard=True)
    executor.run([sample()])
    assert executor.damaged_buffers() == damaged


def test_times_and_intermediate_values():
    first, second = affine().kernels
    empty = binary("add", "+", (X, W, View(3, 0, 0)), items=0)
    executor = Executor(with_kernels(first, empty, second))
    assert_array_equal(executor.run([sample()])[0], expected(sample()))
    assert_array_equal(executor.times(3) > 0, [[True, False, True]] * 3)
    assert_array_equal(executor.read(PRODUCT, np.float32), sample().ravel() * WEIGHTS)


@pytest.mark.parametrize(
    "limit, message",
    [
        ({"allocation": 4 * SIZE - 1}, "tensor 'x' takes 256 bytes, past the allocation limit"),
        ({"memory": 1000}, "takes 1,024 bytes of memory"),
        ({"work_group": 8}, "work-groups of"),
        ({"work_items": (8, 8, 8)}, "work-groups of"),
        ({"alignment": 512}, "not aligned"),
    ],
)
def test_limits(limit, message):
    plan, device = with_kernels(binary("add", "+", (X, W, upper(Y)), items=32)), find_device()
    check_limits(plan, device)
    with pytest.raises(Error, match=message):
        Executor(plan, dataclasses.replace(device, limits=dataclasses.replace(device.limits, **limit)))


def test_local_memory_limit():
    body = "__local float s[1024]; s[i * 16] = y[i]; barrier(CLK_LOCAL_MEM_FENCE); y[i] = s[(i ^ 1) * 16];"
    device = find_device()
    device = dataclasses.replace(device, limits=dataclasses.replace(device.limits, local_memory=1024))
    with pytest.raises(Error, match="local memory"):
        Executor(with_kernels(kernel("swap", "__global float* y", body, (Y,))), device)


def test_missing_extension_names_the_way_out(pocl):
    plan = dataclasses.replace(affine(), target="intel_graphics", extensions=("cl_intel_subgroups",))
    with pytest.raises(Error, match="needs cl_intel_subgroups.*target intel/portable"):
        Executor(plan, pocl)


def test_a_rejected_kernel_shows_the_compilers_log():
    with pytest.raises(Error, match="(?s)rejected a kernel.*nowhere"):
        Executor(with_kernels(kernel("broken", "__global float* y", "y[i] = nowhere;", (Y,))))


def test_a_large_host_input_may_start_anywhere_and_be_read_only():
    network = make_model([node("Conv", ["x", "w"], ["y"])], {"x": (1, 32, 20, 20)}, {"w": normal(16, 32, 3, 3)})
    model, memory = topi_intel.compile(network), np.empty(12_900, np.float32)
    for start in range(6):
        x = memory[-memory.ctypes.data % 128 // 4 + start :][:12_800].reshape(1, 32, 20, 20)
        x[...] = normal(*x.shape, seed=start)
        x.flags.writeable = False
        agrees(model, network, {"x": x})
