"""The Relax pipeline. `topi_intel.compile` and `tvm.compile` share it up to the defined kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from ..choices import Chooser
from ..errors import Error
from ..target import family_of, tvm_config
from .kernels import DefineKernels
from .legalize import Legalize
from .scheduling import ApplySchedules
from .simplify import Simplify


@dataclass(frozen=True)
class Switches:
    """Techniques that a benchmark can turn off, to show what each is worth."""

    templates: bool = True
    """Off, TVM's own fusion and generic schedules take everything."""
    fusion: bool = True
    block_io: bool = True


def to_functions(chooser: Chooser, switches: Switches) -> tvm.transform.Pass:
    """From operators to calls of unscheduled functions."""
    passes = relax.transform
    if switches.templates:
        steps = [Legalize(), DefineKernels(chooser, switches.fusion)]
    else:
        steps = [passes.LegalizeOps(), passes.AnnotateTIROpPattern(), passes.FuseOps(), passes.FuseTIR()]
    sequence = tvm.transform.Sequential(
        [Simplify(), relax.backend.DispatchSampling(), relax.backend.DispatchSortScan(), *steps]
    )

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        with tvm.target.Target(tvm_config(chooser.family)):
            return sequence(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.to_functions")


def executable_pipeline() -> tvm.transform.Pass:
    """The pipeline named `intel_graphics`, which ends in what TVM's virtual machine runs."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=True)
        if target is None:
            raise Error("the intel_graphics pipeline needs a target: run it inside `with tvm.target.Target(...)`")
        family = family_of(target)
        generic = relax.backend.gpu_generic
        ending = [*generic.dataflow_lower_passes(target), *generic.finalize_passes(target)]
        steps = [to_functions(Chooser(family), Switches()), ApplySchedules(family), *ending]
        return tvm.transform.Sequential(steps)(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.executable_pipeline")
