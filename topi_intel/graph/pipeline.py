"""The Relax pipeline. `topi_intel.compile` and `tvm.compile` share it up to the defined kernels."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax, tirx

from ..choices import Chooser, Tuned
from ..dtypes import HALVES
from ..errors import Error, reporting_failure_in
from ..kernels.function import Choice
from ..target import KEY, Family, family_of, tvm_config
from .fusion.defining import DefineKernels
from .fusion.scheduling import ApplySchedules
from .fusion.slow import warn_of_generic
from .legalize import Legalize
from .precision.bfloat16 import WidenBfloat16
from .precision.half import ToHalf
from .precision.half_range import CheckConstants
from .simplify import Simplify


def to_functions(
    chooser: Chooser, precision: str = "float32", lifts: bool = False, planned: bool = True
) -> tvm.transform.Pass:
    """From operators to calls of unscheduled functions."""
    legalize = (
        [CheckConstants()] * (precision == "float16") + [Legalize()] + [ToHalf(precision)] * (precision in HALVES)
    )
    simplify = Simplify(keeps_apart=chooser.keeps_apart)
    sequence = [WidenBfloat16(), simplify, *legalize, DefineKernels(chooser, lifts=lifts, planned=planned)]

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        with tvm.target.Target(tvm_config(chooser.family)):
            for step in sequence:
                with reporting_failure_in(f"the pass {step.info.name}"):
                    module = step(module)
        warn_of_generic(module)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.to_functions")


def report_choices(module: tvm.IRModule, chooser: Chooser) -> None:
    """Tell the user how many of a module's kernels the tuning log covered."""
    choices = [Choice.of(func) for func in module.functions.values() if isinstance(func, tirx.PrimFunc)]
    chooser.report((choice.workload, choice.origin) for choice in choices if choice)


def _bind_target(family: Family) -> tvm.transform.Pass:
    """Give the scheduled functions our target, by which the TIR pipeline knows them. TVM adds the host."""
    target = tvm.target.Target(tvm_config(family))
    return tirx.transform.Apply(lambda func: func if "target" in func.attrs else func.with_attr("target", target))


def executable_pipeline(transform_params: bool = False) -> tvm.transform.Pass:
    """The pipeline named `intel_graphics`, which ends in what TVM's virtual machine runs.

    With `transform_params`, all that depends on weights alone moves to functions of that name.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=True)
        if target is None:
            raise Error("the intel_graphics pipeline needs a target: run it inside `with tvm.target.Target(...)`")
        # This is all that TVM detects of a device, as in `nn.Module.jit`.
        plain = target.kind.name == "opencl" and set(target.keys) == {"opencl", "gpu"}
        family = family_of(KEY if plain else target)
        generic = relax.backend.gpu_generic
        lifting = [relax.transform.ConvertToDataflow(1), relax.transform.LiftTransformParams()] * transform_params
        binding = [_bind_target(family)] * plain
        ending = [*generic.dataflow_lower_passes(target), *generic.finalize_passes(target)]
        chooser = Chooser(family, Tuned(family))
        module = to_functions(chooser, lifts=transform_params, planned=False)(module)
        report_choices(module, chooser)
        return tvm.transform.Sequential([*lifting, ApplySchedules(family), *binding, *ending])(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.executable_pipeline")
