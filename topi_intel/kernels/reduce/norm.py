"""Norms. Statistics are float32, and of the data less one of its own elements: a large mean then costs no digits."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...workloads import Norm
from ..arithmetic import larger
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, let, reshaped
from ..output import OUTPUT, Finish, tiled_output
from .cross_lane import Sweep, SweepConfig, Swept

ZERO = tirx.const(0, "float32")


def norm_term(norm: Norm, value: Expr) -> Expr:
    return tirx.abs(value) if norm.kind == "l1" else let(value, lambda known: known * known)


def norm_factor(norm: Norm, total: Expr) -> Expr:
    """What the data is multiplied by, from the sum of its terms."""
    size = (total / norm.count if norm.kind in ("layer", "rms") else total) + tirx.const(norm.epsilon, "float32")
    size = size if norm.kind == "l1" else tirx.sqrt(size)
    size = larger(size, tirx.const(norm.floor, "float32")) if norm.floor > 0 else size
    return let(size, lambda known: tirx.Select(known == 0, ZERO, 1 / known) if norm.keeps_zeros else 1 / known)


def sweep_of(norm: Norm, split: int) -> Sweep:
    """Plain data in groups is gone through as rows."""
    if norm.groups > 1:
        return Sweep((norm.data[0] * norm.groups, norm.count), (1,), False, split)
    return Sweep(norm.data, norm.axes, norm.packed, split)


def swept_at(sweep: Sweep, place: Expr, part: Expr, step: Expr, lane: Expr) -> list[Expr]:
    """Where an element of `swept` is stored: as NCHW16c, or in the sweep's own shape."""
    index = sweep.index(place, part * sweep.run + step, 0 if sweep.packed else lane)
    return [index[0], index[1] // BLOCK, *index[2:], lane] if sweep.packed else index


def swept(norm: Norm, split: int, data: Operand, finish: Finish) -> te.Tensor:
    """One work-group finds the statistics of a place, and then stores its elements."""
    sweep = sweep_of(norm, split)
    data = data.reshape(sweep.shape)

    def read(index: Sequence[Expr]) -> Expr:
        return data.clamped(*index).astype("float32")

    def centred(index: Sequence[Expr], *thread: Expr) -> Expr:
        return read(index) - pivot(*thread) - mean(*thread) if norm.kind == "layer" else read(index)

    first = tirx.const(0, "int32")
    pivot = sweep.derived("pivot", lambda at, _, lane: read(sweep.index(at, first, 0 if sweep.pooled else lane)))
    total = sweep.fold("total", operator.add, ZERO, lambda index, *thread: read(index) - pivot(*thread))
    mean = sweep.derived("mean", lambda *thread: total(*thread) / norm.count)
    spread = sweep.fold("spread", operator.add, ZERO, lambda *where: norm_term(norm, centred(*where)))
    factor = sweep.derived("factor", lambda *thread: norm_factor(norm, spread(*thread)))

    def value(place: Expr, part: Expr, step: Expr, lane: Expr) -> Expr:
        index = sweep.index(place, part * sweep.run + step, lane)
        return (centred(index, place, part, lane) * factor(place, part, lane)).astype(norm.dtype)

    def plain(place: Expr, part: Expr, step: Expr, lane: Expr) -> Expr:
        return finish(
            value(place, part, step, lane), reshaped(swept_at(sweep, place, part, step, lane), sweep.shape, norm.data)
        )

    loops = (sweep.places, split, sweep.run, BLOCK)
    if norm.packed:
        return tiled_output(loops, norm.data[1], lambda *index: swept_at(sweep, *index), value, finish)
    return te.compute(loops, plain, OUTPUT)


@dataclass(frozen=True)
class NormConfig(SweepConfig):
    template = "norm"


@template
class NormTemplate(Swept[Norm, NormConfig]):
    """A work-group goes through its data up to three times: for the mean, for the spread, and to store."""

    config = NormConfig
    operators = (Norm,)

    def declines(self, workload: Norm) -> str | None:
        return "groups of packed channels cut across the lanes" if workload.packed and workload.groups > 1 else None

    def sweep(self, workload: Norm, split: int) -> Sweep:
        return sweep_of(workload, split)

    def writes_packed(self, workload: Norm) -> bool:
        return workload.packed

    def define(self, workload: Norm, config: NormConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return swept(workload, config.split, inputs[0], finish)

    def stored_at(self, workload: Norm, config: NormConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return swept_at(self.sweep(workload, config.split), *index)

    def stored_shape(self, workload: Norm, config: NormConfig) -> Shape | None:
        return None if workload.packed else self.sweep(workload, config.split).shape
