"""Norms. Statistics are float32, and of the data less one of its own elements: a large mean then costs no digits."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...workloads import Norm
from ..arithmetic import larger
from ..matching import template
from ..operand import Expr, Operand, let
from ..output import Finish
from .cross_lane import CrossLaneConfig, Normalizing, Reduction

ZERO = tirx.const(0, "float32")


def norm_term(norm: Norm, value: Expr) -> Expr:
    return tirx.abs(value) if norm.kind == "l1" else let(value, lambda known: known * known)


def norm_factor(norm: Norm, total: Expr) -> Expr:
    """What the data is multiplied by, from the sum of its terms."""
    size = (total / norm.count if norm.kind in ("layer", "rms") else total) + tirx.const(norm.epsilon, "float32")
    size = size if norm.kind == "l1" else tirx.sqrt(size)
    size = larger(size, tirx.const(norm.floor, "float32")) if norm.floor > 0 else size
    return let(size, lambda known: tirx.Select(known == 0, ZERO, 1 / known) if norm.keeps_zeros else 1 / known)


def reduction_of(norm: Norm, split: int, unroll: int) -> Reduction:
    """Plain data in groups is reduced as rows."""
    if norm.groups > 1:
        return Reduction((norm.data[0] * norm.groups, norm.count), (1,), False, split, unroll)
    return Reduction(norm.data, norm.axes, norm.packed, split, unroll)


def normalize(norm: Norm, reduction: Reduction, data: Operand, finish: Finish) -> te.Tensor:
    """One work-group finds the statistics of some elements, and then stores them."""
    data = data.reshape(reduction.shape)

    def read(index: Sequence[Expr]) -> Expr:
        return data.clamped(*index).astype("float32")

    def centred(index: Sequence[Expr], *thread: Expr) -> Expr:
        return read(index) - pivot(*thread) - mean(*thread) if norm.kind == "layer" else read(index)

    first = tirx.const(0, "int32")
    pivot = reduction.per_thread(
        "pivot", lambda at, _, lane: read(reduction.index(at, first, 0 if reduction.crosses_lanes else lane))
    )
    total = reduction.reduce("total", operator.add, ZERO, lambda index, *thread: read(index) - pivot(*thread))
    mean = reduction.per_thread("mean", lambda *thread: total(*thread) / norm.count)
    spread = reduction.reduce("spread", operator.add, ZERO, lambda *where: norm_term(norm, centred(*where)))
    factor = reduction.per_thread("factor", lambda *thread: norm_factor(norm, spread(*thread)))

    return reduction.mapped(norm.data, lambda at, *own: (centred(at, *own) * factor(*own)).astype(norm.dtype), finish)


@dataclass(frozen=True)
class NormConfig(CrossLaneConfig):
    template = "norm"


@template
class NormTemplate(Normalizing[Norm, NormConfig]):
    """A work-group goes through its data up to three times: for the mean, for the spread, and to store."""

    config = NormConfig
    operators = (Norm,)

    def declines(self, workload: Norm) -> str | None:
        return "groups of packed channels cut across the lanes" if workload.packed and workload.groups > 1 else None

    def reduction(self, workload: Norm, config: NormConfig) -> Reduction:
        return reduction_of(workload, config.split, config.unroll)

    def define(self, workload: Norm, config: NormConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return normalize(workload, self.reduction(workload, config), inputs[0], finish)
