"""Softmax, in float32."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...workloads import Softmax
from ..arithmetic import larger
from ..matching import template
from ..operand import Expr, Operand
from ..output import Finish
from .cross_lane import CrossLaneConfig, Normalizing, Reduction


@dataclass(frozen=True)
class SoftmaxConfig(CrossLaneConfig):
    template = "softmax"


@template
class SoftmaxTemplate(Normalizing[Softmax, SoftmaxConfig]):
    """A work-group goes along the axis three times: for the maximum, for the sum, and to store."""

    config = SoftmaxConfig
    operators = (Softmax,)

    def reduction(self, workload: Softmax, config: SoftmaxConfig) -> Reduction:
        return Reduction(workload.data, (workload.axis,), workload.packed, config.split, config.unroll)

    def define(self, workload: Softmax, config: SoftmaxConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        reduction = self.reduction(workload, config)
        data = inputs[0].reshape(reduction.shape)

        def read(index: Sequence[Expr], *_: Expr) -> Expr:
            return data.clamped(*index).astype("float32")

        def exponential(index: Sequence[Expr], *thread: Expr) -> Expr:
            return tirx.exp(read(index) - row_max(*thread))

        def probability(index: Sequence[Expr], *thread: Expr) -> Expr:
            return (exponential(index, *thread) / total(*thread)).astype(workload.dtype)

        row_max = reduction.reduce("row_max", larger, tirx.const(-math.inf, "float32"), read)
        total = reduction.reduce("total", operator.add, tirx.const(0, "float32"), exponential)
        return reduction.mapped(workload.data, probability, finish)
