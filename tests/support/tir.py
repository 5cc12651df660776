"""Small kernels built straight in TIR, so that a test says exactly what the lowering is given."""

import numpy as np
import tvm
from tvm import tirx

from topi_intel.lowering.launches import lower
from topi_intel.runtime.executor import Executor
from topi_intel.runtime.plan import Check, Kernel, Plan, Port, View
from topi_intel.target import family_of

SIZE = 256
GPU = "intel/gen9"


def store(buffer, index, value):
    return tirx.BufferStore(buffer, value, [index])


def when(condition, statement):
    return tirx.IfThenElse(condition, statement, None)


def seq(*statements):
    return tirx.SeqStmt(statements)


def build(body, *, target=GPU, check=False, lanes=16, dtype="float32"):
    """The launch of `body(source, result, lane)` on one work-group."""
    source, result = (tirx.decl_buffer((SIZE,), dtype, name) for name in ("source", "result"))
    thread = tvm.te.thread_axis("threadIdx.x")
    scope = tirx.AttrStmt(thread, "thread_extent", lanes, body(source, result, thread.var))
    func = tirx.PrimFunc([source, result], scope).with_attr({"s_tir": True, "tirx.noalias": True})
    (launch,) = lower(func, "trial", family_of(target), check=check).launches
    return launch


def plan_of(launch, dtype="float32"):
    size = SIZE * np.dtype(dtype).itemsize
    views = [View(0, 0, size), View(1, 0, size)]
    checks = () if launch.faults is None else (Check(View(2, 0, 4), "trial", launch.faults),)
    args = tuple(views[slot] for slot in launch.args) + tuple(check.view for check in checks)
    kernel = Kernel(launch.name, launch.source, 0, "hand-written", args, launch.global_size, launch.local_size)
    source, result = (Port(name, (SIZE,), dtype, dtype, view) for name, view in zip(("x", "y"), views, strict=True))
    return Plan(GPU, launch.extensions, (size, size, 4), {}, (source,), (result,), (kernel,), checks)


def executor(launch, device, dtype="float32"):
    return Executor(plan_of(launch, dtype), device, poison=True, guard=True, cache=False)


def run(launch, device, dtype="float32"):
    """The result for the source 0, 1, 2, ...; NaN where nothing was stored."""
    return executor(launch, device, dtype).run([np.arange(SIZE, dtype=dtype)])[0]
