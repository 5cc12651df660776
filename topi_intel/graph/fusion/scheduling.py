"""The pass that schedules every function: by its choice, or by TVM's generic GPU rules."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from ...ir import binds_threads
from ...kernels.function import Choice, apply_schedule
from ...lowering.lanes import GENERIC
from ...target import Family, tvm_config


def _generic(func: tirx.PrimFunc, family: Family) -> tirx.PrimFunc:
    rules = dlight.gpu.Matmul(), dlight.gpu.GEMV(), dlight.gpu.Reduction(), dlight.gpu.GeneralReduction()
    module = tvm.IRModule({"main": func})
    # The generic rules take lock-step execution of a warp for granted, which only sub-group intrinsics would give.
    with tvm.target.Target({**tvm_config(family), "thread_warp_size": 1}):
        try:
            module = dlight.ApplyDefaultSchedule(*rules, dlight.gpu.Fallback())(module)
        except (s_tir.ScheduleError, AssertionError, ValueError, RuntimeError):
            # A rule may fail on a function that it should have declined. One thread an element always works.
            module = s_tir.transform.DefaultGPUSchedule()(module)
    return module["main"].with_attr(GENERIC, True)


def scheduled(func: tirx.PrimFunc, family: Family) -> tirx.PrimFunc:
    """A function with its schedule. One that has a schedule already keeps it."""
    if func.attrs.get("tirx.is_scheduled") or func.attrs.get("tirx.is_host_func"):
        return func
    choice = Choice.of(func)
    if choice is None and binds_threads(func):
        return func.with_attr("tirx.is_scheduled", True)
    return _generic(func, family) if choice is None else apply_schedule(func, choice, family)


def ApplySchedules(family: Family) -> tvm.transform.Pass:
    """Schedule each function of a module."""

    def transform(func: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        return scheduled(func, family)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.ApplySchedules")
