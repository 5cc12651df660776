"""What one call leaves behind for the next: after an exception, after a large result, and on a faulty driver."""

import dataclasses
import itertools
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from pyopencl.array import Array, to_device

import topi_intel
from tests.support.devices import XMX, fake, ip
from tests.support.models import make_model, node
from tests.support.plans import affine, expected, sample
from topi_intel.runtime import Executor, check_limits

RUNTIME = str(Path(topi_intel.runtime.__file__).parent)
STATEFUL = tuple(f"{RUNTIME}/{name}.py" for name in ("executor", "launcher", "memory", "program", "results", "queues"))


def doubling(shape):
    return topi_intel.compile(make_model([node("Add", ["x", "x"], ["y"])], {"x": shape}))


def interrupted(step, call):
    """Whether `call` reaches its `step`-th distinct line of the runtime. It gets a Ctrl-C there."""
    seen = set()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in STATEFUL:
            return None
        seen.add((frame.f_code, frame.f_lineno, frame.f_back.f_lineno))
        if event == "line" and len(seen) > step:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return error  # A prompt keeps the traceback, and all that its frames hold.
    finally:
        sys.settrace(previous)
    return None


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("shape", [(1, 8192), (1, "n")])
def test_an_exception_on_any_line_of_a_call_leaves_the_model_right(shape, on_device):
    model = doubling(shape)

    def run(value, length=8192):
        x = np.full((1, length if "n" in shape else 8192), value, np.float32)
        return model.run([to_device(model.queue, x) if on_device else x], on_device=on_device)[0]

    def values(result):
        return set(np.unique(result.get() if isinstance(result, Array) else result))

    for step in itertools.count():
        held = run(1)
        error = interrupted(step, lambda step=step: run(2, 12000 + step % 2 * 9000))
        later = [run(3), run(4, 12000)]
        assert [values(each) for each in (held, *later)] == [{2}, {6}, {8}], f"step {step}"
        if error is None:
            break
    assert step > 100


@pytest.mark.parametrize("on_device", [False, True])
def test_a_large_result_that_was_dropped_is_given_back(on_device):
    model, process = doubling((1, "n")), psutil.Process()
    small = [np.ones((1, 10_000), np.float32)]
    model.run(small)
    before = process.memory_info().rss
    model.run([np.ones((1, 1 << 24), np.float32)], on_device=on_device)
    for _ in range(12):
        model.run(small)
    assert process.memory_info().rss - before < 32 << 20


def test_a_dimensions_name_reaches_an_error_as_text():
    name = "n\x1b[2J\n"
    model = topi_intel.compile(make_model([node("Add", ["x", "z"], ["y"])], {"x": (2, name), "z": (2, name)}))
    for shapes in ([(2, 3), (2, 4)], [(5, 3), (2, 3)], [(2, 3)], [(2, 1 << 30)] * 2):
        with pytest.raises(topi_intel.Error, match=r"n\\x1b\[2J\\n") as caught:
            model.run([np.broadcast_to(np.float32(0), shape) for shape in shapes])
        assert str(caught.value).isprintable()


def test_a_saved_model_emulates_dpas_under_a_driver_that_would_corrupt_it(intel_device):
    plan, guard = affine(), "defined(cl_intel_subgroup_matrix_multiply_accumulate)"
    prefix = f"#define cl_intel_subgroup_matrix_multiply_accumulate 1\n#if {guard}\n#error real dpas\n#endif\n"
    plan = dataclasses.replace(
        plan, kernels=tuple(dataclasses.replace(each, source=prefix + each.source) for each in plan.kernels)
    )
    arc = dict(kind="gpu", ip_version=ip(12, 55), extensions=XMX, driver="22.43.24595")
    with pytest.warns(UserWarning, match="driver 22.43.24595 lacks the workaround"):
        check_limits(plan, fake(**arc))
    with pytest.warns(UserWarning, match="emulates"):
        executor = Executor(plan, dataclasses.replace(intel_device, **arc), cache=False)
    assert_array_equal(executor.run([sample()])[0], expected(sample()))
