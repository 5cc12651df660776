"""bfloat16 at a template's edges. Only `dpas` multiplies it, so other templates are defined as for float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dtypes import is_from_bfloat16
from ...kernels.function import Choice
from ...kernels.lookup import template_of
from ...kernels.operand import Expr, Operand
from ...kernels.output import Epilogues, Finish
from ...target import MATRIX_ENGINES
from ...workloads import Elementwise


def narrowed(weight: np.ndarray) -> np.ndarray:
    """Weights that came from bfloat16 go back to it, which loses nothing and halves what a kernel reads."""
    return weight.astype("bfloat16") if is_from_bfloat16(weight) else weight


def widened(operand: Operand, dtype: str = "float32") -> Operand:
    """bfloat16, read as `dtype`. Any other operand stays as it is."""
    if operand.dtype != "bfloat16" or dtype == operand.dtype:
        return operand
    return Operand(operand.shape, dtype, lambda *at: operand.read(*at).astype(dtype), operand.limits, operand.fill)


def define(choice: Choice, inputs: Sequence[Operand], finish: Finish) -> Any:
    """The template's definition."""
    template, workload = template_of(choice.config), choice.workload
    if workload.dtype != "bfloat16" or MATRIX_ENGINES in template.requires or isinstance(workload, Elementwise):
        inputs = [widened(each, slot.dtype) for each, slot in zip(inputs, workload.slots, strict=True)]
        return template.define(workload, choice.config, inputs, finish)
    wide = dataclasses.replace(workload, dtype="float32")  # type: ignore[call-arg]
    inputs = [widened(each) for each in inputs]

    def rounded(sums: Expr, at: Sequence[Expr]) -> Expr:
        dtype = workload.output_dtype
        return finish(tuple(each.astype(dtype) for each in sums) if isinstance(sums, tuple) else sums.astype(dtype), at)

    inner = finish.inner if isinstance(finish, Epilogues) else ()
    return template.define(wide, choice.config, inputs, Epilogues(inner, rounded))
