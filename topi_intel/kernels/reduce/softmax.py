"""Softmax, in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te, tirx

from ...target import Family
from ...workloads import Softmax
from ..arithmetic import reduce_max
from ..base import Config, Effort, Template
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div
from ..output import OUTPUT, Finish, packed_output
from ..steps import bind_lanes, compute_at, launch, stage, unroll


def _reduce(name: str, shape: Shape, extent: int, fold: Callable[..., Expr], value: Callable[..., Expr]) -> te.Tensor:
    """A stage that folds `value(step, *index)` over `extent` steps."""

    def element(*index: Expr) -> Expr:
        step = te.reduce_axis((0, extent), "step")
        return fold(value(step, *index), axis=[step])

    return te.compute(shape, element, name=name)


def lane_axis(softmax: Softmax) -> int:
    """The axis that lanes run along: the one whose neighbours are neighbours in memory."""
    wide = [axis for axis, extent in enumerate(softmax.data) if extent != 1]
    return 1 if softmax.packed else max([softmax.axis, *wide])


def softmax(workload: Softmax, data: Operand, finish: Finish) -> te.Tensor:
    """exp(x - max) / sum. Where lanes run along the softmax's own axis, they pool their maxima and their sums."""
    shape, axis, wide = workload.data, workload.axis, lane_axis(workload)
    blocked = [ceil_div(extent, BLOCK) if index == wide else extent for index, extent in enumerate(shape)]
    steps = blocked.pop(axis)
    places = (*blocked, BLOCK)

    def element(step: Expr, *place: Expr) -> Expr:
        index = [*place[:axis], step, *place[axis:-1]]
        index[wide] = index[wide] * BLOCK + place[-1]
        value = data.clamped(*index).astype("float32")
        return tirx.Select(index[wide] < shape[wide], value, tirx.const(-math.inf, "float32"))

    def over_axis(name: str, fold: Callable[..., Expr], value: Callable[..., Expr]) -> te.Tensor:
        if axis != wide:
            return _reduce(name, places, steps, fold, value)
        own = _reduce(f"lane_{name}", places, steps, fold, value)
        shared = te.compute(places, lambda *place: own(*place), name=f"shared_{name}")
        return _reduce(name, places, BLOCK, fold, lambda lane, *place: shared(*place[:-1], lane))

    peak = over_axis("peak", reduce_max, element)
    total = over_axis("total", te.sum, lambda step, *place: tirx.exp(element(step, *place) - peak(*place)))

    def value(index: Sequence[Expr]) -> Expr:
        place = [at // BLOCK if number == wide else at for number, at in enumerate(index) if number != axis]
        place.append(index[wide] % BLOCK)
        return (tirx.exp(data.clamped(*index).astype("float32") - peak(*place)) / total(*place)).astype(workload.dtype)

    if workload.packed:
        return packed_output(shape, lambda n, block, y, x, lane: value((n, block * BLOCK + lane, y, x)), finish)
    return te.compute(shape, lambda *index: finish(value(index), index), name=OUTPUT)


@dataclass(frozen=True)
class SoftmaxConfig(Config):
    template = "softmax"
    repeat: int = 1
    """Softmaxes that a sub-group does in turn."""


@template
class SoftmaxTemplate(Template[Softmax, SoftmaxConfig]):
    """A sub-group goes along the axis three times: for the maximum, for the sum, and to store."""

    config = SoftmaxConfig
    operators = (Softmax,)
    takes_open_sizes = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(repeat=(1,) if family.gpu else (1, 8))

    def reads_packed(self, workload: Softmax) -> bool:
        return workload.packed

    def writes_packed(self, workload: Softmax) -> bool:
        return workload.packed

    def effort(self, workload: Softmax, config: SoftmaxConfig) -> Effort:
        return Effort(workload.flops, max(1, math.prod(workload.data) // workload.data[workload.axis] // config.repeat))

    def define(self, workload: Softmax, config: SoftmaxConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return softmax(workload, inputs[0], finish)

    def schedule(self, sch: s_tir.Schedule, workload: Softmax, config: SoftmaxConfig, family: Family) -> None:
        output = sch.get_sblock(OUTPUT)
        places = list(sch.get_loops(output))
        if workload.packed:
            lane = places.pop()
        else:
            wide = lane_axis(workload)
            places[wide], lane = sch.split(places[wide], [None, BLOCK])
        step = places.pop(workload.axis)
        places = places or [sch.add_unit_loop(step)]
        sch.reorder(*places, lane, step)

        names = [f"{prefix}{name}" for name in ("total", "peak") for prefix in ("", "shared_", "lane_")]
        folds = []
        for name, block in [(name, block) for name in names if (block := stage(sch, name)) is not None]:
            if name.startswith("shared_"):
                bind_lanes(sch, compute_at(sch, block, places[-1], "warp")[-1])
                continue
            *_, own_lane, fold = compute_at(sch, block, places[-1])
            bind_lanes(sch, own_lane)
            if workload.axis == lane_axis(workload) and not name.startswith("lane_"):
                unroll(sch, fold)
            folds.append((block, fold))
        bind_lanes(sch, lane)
        launch(sch, places, config.repeat)
        for block, fold in folds:
            sch.decompose_reduction(block, fold)
