"""The pipeline's passes, for pipelines of your own. They are listed in the order in which they run.

`target` is a target's name, or a `tvm.target.Target` made from one.
"""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx
from tvm.ir.transform import Pass

from .choices import Chooser, Tuned
from .graph import legalize
from .graph.fusion import defining, scheduling
from .graph.pipeline import report_choices
from .graph.simplify import Simplify
from .lowering.pipeline import finish_kernels, to_kernels
from .target import family_of, tvm_config

__all__ = ["Simplify", "Legalize", "DefineKernels", "ApplySchedules", "LowerToKernels", "AttachPrelude"]


def Legalize(target: Any) -> Pass:
    """Turn each operator into an anchor if a template takes it, and into a call of a TIR function if none does."""
    scope = tvm.target.Target(tvm_config(family_of(target)))

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        with scope:
            return legalize.Legalize()(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Legalize")


def DefineKernels(target: Any, fuse: bool = True) -> Pass:
    """Fuse, choose layouts and configs, and replace each group by a call of an unscheduled function."""
    family = family_of(target)

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        chooser = Chooser(family, Tuned(family))
        module = defining.DefineKernels(chooser, fuse)(module)
        report_choices(module, chooser)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.DefineKernels")


def ApplySchedules(target: Any) -> Pass:
    """Schedule each TIR function by its template, or by TVM's generic rules. One with a schedule keeps it."""
    return scheduling.ApplySchedules(family_of(target))


def LowerToKernels(target: Any, block_io: bool = True) -> Pass:
    """Lower scheduled TIR functions to host functions and the kernels that they launch, with sub-group intrinsics."""
    bound = tvm.target.Target(tvm_config(family_of(target)), host="llvm" if tvm.runtime.enabled("llvm") else "c")
    return tvm.transform.Sequential([tirx.transform.BindTarget(bound), to_kernels(block_io)])


def AttachPrelude() -> Pass:
    """Make each kernel ready for TVM's OpenCL code generator. Host functions stay as they are."""

    def transform(func: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        is_kernel = "tirx.kernel_launch_params" in func.attrs
        return finish_kernels()(tvm.IRModule({"kernel": func}))["kernel"] if is_kernel else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.AttachPrelude")
