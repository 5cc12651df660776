"""Schedules and lowers the functions that a plan calls."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tvm import s_tir, tirx

from ..graph.kernels.scheduling import scheduled
from ..ir import ROUTINE
from ..lowering.launches import Program, lower
from ..target import Family
from ..templates import template_of
from ..templates.function import Choice


@dataclass(frozen=True)
class Lowered:
    """A function as launches, with what the plan reports of each."""

    program: Program
    choice: Choice | None
    flops: tuple[int, ...]


def lower_function(name: str, func: tirx.PrimFunc, family: Family, check: bool = False) -> Lowered:
    """Schedule and lower one function of a module."""
    choice = Choice.of(func)
    name = re.sub(r"[^A-Za-z0-9]+", "_", name)
    if choice is None:
        program = lower(scheduled(func, family), f"generic_{name}", family, check=check)
        flops, main = 0 if ROUTINE in func.attrs else int(s_tir.analysis.estimate_tir_flops(func.body)), 0
    else:
        stages = template_of(choice.config).stages(choice.config)
        name = f"k_{name}" if name.isalpha() else name
        program = lower(scheduled(func, family), name, family, stages=stages, check=check)
        flops, main = (
            0 if choice.copies else choice.workload.flops,
            stages.index("product") if "product" in stages else 0,
        )
    return Lowered(program, choice, tuple(flops * (index == main) for index in range(len(program.launches))))
