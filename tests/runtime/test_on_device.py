"""pyopencl arrays in and out, and results that are written in place."""

import contextlib
import dataclasses
import gc

import numpy as np
import psutil
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal
from pyopencl.array import Array, to_device

from tests.support.plans import SIZE, WEIGHTS, WHOLE, affine, expected, identity, kernel, port, sample
from topi_intel import Error, Model
from topi_intel.runtime import Executor, find_device
from topi_intel.runtime.plan import Check, Count, IndexRange, Plan, View

LARGE = 1 << 14


def doubling(count=LARGE):
    """y = 2 x, by halves, as a concatenation in place is written. `y` is an output twice, and `x` once."""
    x, y = View(0, 0, 4 * count), View(1, 0, 4 * count)
    parameters = "__global float* x, __global float* y"
    kernels = tuple(
        kernel(
            f"half{n}",
            parameters,
            f"y[i] = 2 * x[i + {n * count // 2}];",
            (x, View(1, 2 * count * n, 2 * count)),
            count // 2,
        )
        for n in range(2)
    )
    outputs = tuple(port(name, view, (count,)) for name, view in (("y", y), ("again", y), ("x", x)))
    return Plan("intel/portable", (), (x.size, y.size), {}, (port("x", x, (count,)),), outputs, kernels)


def refusing_negatives():
    x, flag = WHOLE[0], View(1, 0, 4)
    look = kernel("look", "__global float* x, __global int* bad", "if (x[i] < 0) *bad = 1;", (x, flag))
    ports = (port("x", x),)
    return Model(Plan("intel/portable", (), (x.size, 4), {}, ports, ports, (look,), (Check(flag, "x is negative"),)))


@contextlib.contextmanager
def stalled(queue):
    """Nothing in the queue runs until the block ends."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


@pytest.mark.parametrize("options", [{}, {"guard": True, "poison": True}])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("runtime", ["intel_device", "pocl"])
def test_every_mix_of_host_and_device_gives_results_that_stay_valid(request, runtime, shared, options):
    device = dataclasses.replace(request.getfixturevalue(runtime), shares_memory=shared)
    executor, kept = Executor(doubling(), device, **options), []
    for turn in range(16):
        x = np.arange(LARGE, dtype=np.float32) + turn
        outputs = executor.run([to_device(executor.queue, x) if turn % 2 else x], on_device=turn % 4 >= 2)
        assert all(isinstance(output, Array if turn % 4 >= 2 else np.ndarray) for output in outputs)
        if turn % 3:  # The others' memory is free again. A view alone must hold its own.
            kept.append((x[5:], [output[5:] for output in outputs]))
    executor.run([-x])
    executor.times()
    del executor, outputs
    gc.collect()
    for x, outputs in kept:
        got = [output.get() if isinstance(output, Array) else output for output in outputs]
        assert_array_equal(got, [2 * x, 2 * x, x])


def test_host_results_are_separate_and_writable_and_their_memory_is_reused():
    model, x = Model(doubling()), np.arange(LARGE, dtype=np.float32)
    y, again, _ = model.run([x])
    y[:] = 0
    assert_array_equal(again, 2 * x)
    address = y.ctypes.data
    del y
    y, *_ = model.run([again])
    assert y.ctypes.data == address
    assert_array_equal(y, 4 * x)


def test_models_chain_with_no_wait_and_no_host_copy(monkeypatch):
    first, second = Model(affine()), Model(affine())
    x = to_device(first.queue, sample())
    second.prepare()
    monkeypatch.setattr(cl, "enqueue_copy", None)
    with stalled(first.queue):
        (z,) = second.run(first.run(x, on_device=True), on_device=True)
        assert z.events[0].command_execution_status != cl.command_execution_status.COMPLETE
    monkeypatch.undo()
    assert_array_equal(z.get(), Model(affine()).run(Model(affine()).run([sample()]))[0], strict=True)


def test_inputs_may_change_as_soon_as_the_call_returns():
    model = Model(affine())
    host, other = sample(1), to_device(cl.CommandQueue(model.queue.context), sample(2))
    with stalled(model.queue):
        results = [model.run([x], on_device=True)[0] for x in (host, other)]
        host[:] = 0
        cl.enqueue_fill_buffer(other.queue, other.data, np.float32(0), 0, other.nbytes)
    assert_array_equal([result.get() for result in results], [expected(sample(1)), expected(sample(2))])


def test_an_input_may_be_a_slice():
    model = Model(affine())
    both = to_device(model.queue, np.concatenate([sample(0)[:1], sample(1)]))
    assert_array_equal(model.run([both[1:]])[0], expected(sample(1)))


def test_an_input_that_starts_off_a_cache_line_is_copied_and_not_lent():
    class SubBuffer(cl.Buffer):  # As Intel's GPU driver makes them. The CPU runtime refuses to.
        def get_info(self, what):
            return 4 if what == cl.mem_info.OFFSET else super().get_info(what)

    executor, flags = Executor(affine()), cl.mem_flags
    context, raw = executor.queue.context, np.empty(1024, np.float32)
    host = raw[-raw.ctypes.data % 128 // 4 + 1 :][:SIZE]
    for seed, kind, flag in ((0, SubBuffer, flags.COPY_HOST_PTR), (1, cl.Buffer, flags.USE_HOST_PTR)):
        host[:] = sample(seed).ravel()
        x = Array(executor.queue, (4, 16), np.float32, data=kind(context, flag, hostbuf=host))
        assert_array_equal(executor.run([x])[0], expected(sample(seed)))
        assert executor._memory.buffers[0].int_ptr != x.data.int_ptr


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda queue: to_device(queue, sample()[:2]), r"shape \(2, 16\)"),
        (lambda queue: to_device(queue, sample().astype(np.int32)), "pyopencl array of int32; the model takes"),
        (lambda queue: to_device(queue, sample().T.copy()).T, "C order"),
        (lambda queue: Array(cl.Context([queue.device]), (4, 16), np.float32), "model.queue"),
    ],
)
def test_a_bad_device_array_is_named_and_the_model_still_runs(make, message):
    model = Model(affine())
    with pytest.raises(Error, match=message):
        model.run([make(model.queue)], on_device=True)
    assert_array_equal(model.run([sample()], on_device=True)[0].get(), expected(sample()))


@pytest.mark.parametrize(
    "wait",
    [
        lambda model, y: y.get(),
        lambda model, y: y.finish(),
        lambda model, y: y.map_to_host(),
        lambda model, y: y[1:].get(),
        lambda model, y: Model(affine()).run([y.ravel().reshape(4, 16)]),
        lambda model, y: Model(affine()).run([y.copy().with_queue(None)]),
        lambda model, y: model.queue.finish(),
        lambda model, y: model.run([abs(sample())]),
        lambda model, y: Model(affine()).run([y]),
        lambda model, y: Model(affine()).run([y], on_device=True)[0].get(),
    ],
)
def test_a_kernels_flag_is_raised_by_the_next_wait(wait):
    model = refusing_negatives()
    (y,) = model.run([sample()], on_device=True)
    (good,) = model.run([abs(sample())], on_device=True)
    with pytest.raises(Error, match="x is negative"):
        wait(model, y)
    model.queue.finish()
    assert_array_equal(good.get(), abs(sample()))
    for derived in (y, y[1], y.T, y.view(np.int32), y.astype(np.int32), y + 1):
        with pytest.raises(Error, match="x is negative"):
            derived.get()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_indices_on_the_device_are_tested_there(dtype):
    plan = identity((3,), dtype)
    ranged = dataclasses.replace(plan.inputs[0], ranges=(IndexRange(-5, 5, "an index is out of range"),))
    model = Model(dataclasses.replace(plan, inputs=(ranged,)))
    lowest = 0 if dtype.startswith("u") else -5
    good = np.array([lowest, 0, 4], dtype)
    assert_array_equal(model.run(to_device(model.queue, good))[0], good)
    for bad in (5, lowest - 1):
        with pytest.raises(Error, match="out of range; input 'x'"):
            model.run(to_device(model.queue, np.array([0, 0, bad]).astype(dtype)), on_device=True)[0].get()


@pytest.mark.parametrize("dtype, stored", [("float32", "float16"), ("float64", "float32"), ("float64", "float16")])
def test_the_device_converts_floats_exactly_as_numpy_does(intel_device, pocl, dtype, stored):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(dtype)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, ties, np.nextafter(ties, 0), [np.nan, np.inf, -np.inf, 65519.99]]).astype(dtype)
    for device in (intel_device, pocl):
        model = Model(identity(x.shape, dtype, stored), device)
        want = x.astype(stored).astype(dtype)
        assert_array_equal(model.run([x])[0], want, strict=True)
        assert_array_equal(model.run([to_device(model.queue, x)], on_device=True)[0].get(), want, strict=True)


def test_a_value_past_the_range_of_half_is_refused_on_either_side():
    model, x = Model(identity((2,), "float32", "float16")), np.array([1, -65520], np.float32)
    with pytest.raises(Error, match="input 'x' holds -6.55e.04, outside float16"):
        model.run([x])
    with pytest.raises(Error, match="input 'x' holds a value outside float16"):
        model.run([to_device(model.queue, x)], on_device=True)[0].get()


def test_without_doubles_only_the_host_converts_them():
    device = find_device()
    device = dataclasses.replace(device, extensions=device.extensions - {"cl_khr_fp64"})
    model = Model(identity((2,), "float64", "float32"), device)
    assert_array_equal(model.run([np.ones(2)])[0], np.ones(2), strict=True)
    with pytest.raises(Error, match="float64, which this device cannot convert"):
        model.run([np.ones(2)], on_device=True)


@pytest.mark.parametrize("shape", [(), (2, 0)])
def test_scalars_and_empty_tensors(shape):
    model, x = Model(identity(shape, "float32", "float16")), np.ones(shape, np.float32)
    assert_array_equal(model.run([to_device(model.queue, x)], on_device=True)[0].get(), x, strict=True)


def test_counted_and_constant_outputs():
    plan, count = affine(), View(4, 0, 4)
    outputs = (dataclasses.replace(plan.outputs[0], count=Count(1, count)), port("weights", WHOLE[1], (SIZE,)))
    constants = {**plan.constants, 4: np.array([3], np.int32)}
    plan = dataclasses.replace(plan, buffers=(*plan.buffers, 4), constants=constants, outputs=outputs)
    assert_array_equal(Model(plan).run([sample()], on_device=True)[0].get(), expected(sample())[:, :3])
    (weights,) = Model(dataclasses.replace(plan, outputs=outputs[1:])).run([sample()], on_device=True)
    assert_array_equal(weights.get(), WEIGHTS)


def test_memory_stays_flat_for_a_caller_who_never_waits():
    model = Model(doubling())
    x = to_device(model.queue, np.zeros(LARGE, np.float32))

    def resident_after(calls):
        nonlocal x
        for _ in range(calls):
            x, *_ = model.run([x], on_device=True)
        return psutil.Process().memory_info().rss

    before = resident_after(300)
    assert resident_after(2000) - before < 16 << 20
