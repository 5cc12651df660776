"""FlattenAndUnpad and PadAndUnflatten: a sub-group moves a stretch of one row, in blocks."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import ir, relax, s_tir, te

from ..compute import ragged
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Operand, ceil_div
from ..compute.product import largest_divisor
from ..ir import binds_threads, collect
from ..lowering.lanes import is_call
from ..target import Family
from ..templates.base import Config, Effort, Template
from ..templates.steps import Loop, bind_lanes, launch, place, unroll
from ..workloads import FlattenAndUnpad, PadAndUnflatten, Ragged, Workload
from .anchors import anchor
from .matching import Graph, matcher, template


@matcher("call_tir")
def _marked(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """An unscheduled function that is one of the two public definitions, of its data and then its indices."""
    func = graph.function(call)
    if func is None or len(func.params) != 3 or len(call.args) != 2:
        return None
    blocks = [block for block in collect(func.body, s_tir.SBlock) if block.name_hint != "root"]
    if len(blocks) != 1 or ragged.WORKLOAD not in blocks[0].annotations or binds_threads(func):
        return None
    (choice,) = (each for each in collect(blocks[0].body, ir.Call) if is_call(each, "if_then_else"))
    if not all(load.source.same_as(func.params[1]) for load in collect(choice.args[0], ir.TensorLoad)):
        return None
    workload = Workload.from_json(json.loads(str(blocks[0].annotations[ragged.WORKLOAD])))
    return graph.emit(anchor(workload, *call.args[1].fields))


_MOST_UNROLLED = 8


@dataclass(frozen=True)
class RaggedConfig(Config):
    """Knobs of a move of rows."""

    blocks: int = 1
    """Blocks of 16 elements in a stretch."""
    repeat: int = 1
    """Stretches that a sub-group does in turn."""


@dataclass(frozen=True)
class UnpadConfig(RaggedConfig):
    template = "flatten_and_unpad"


@dataclass(frozen=True)
class PadConfig(RaggedConfig):
    template = "pad_and_unflatten"
    owners: int = 1
    """Work-items that sort the indices, each for its own range of rows."""


R = TypeVar("R", bound=Ragged)
K = TypeVar("K", bound=RaggedConfig)


def _stretches(workload: Ragged, blocks: int) -> int:
    """Rows shorter than a block lie end to end, so that no lane is idle."""
    rows = workload.count if isinstance(workload, FlattenAndUnpad) else workload.rows
    if workload.width < BLOCK:
        return max(1, ceil_div(rows * workload.width, BLOCK))
    return max(1, rows * ceil_div(workload.width, blocks * BLOCK))


class _Ragged(Template[R, K]):
    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(blocks=(1, 2, 4, 8), repeat=(1, 4)) if family.gpu else dict(blocks=(4, 64), repeat=(1, 8, 64))

    def fit(self, workload: R, config: K) -> K:
        blocks = largest_divisor(max(1, ceil_div(workload.width, BLOCK)), config.blocks)
        return dataclasses.replace(config, blocks=blocks, repeat=min(config.repeat, _stretches(workload, blocks)))

    def effort(self, workload: R, config: K) -> Effort:
        stretches = _stretches(workload, config.blocks)
        return Effort(stretches * config.blocks * BLOCK, ceil_div(stretches, config.repeat))

    def spread(self, sch: s_tir.Schedule, workload: R, config: K, family: Family) -> Loop:
        """Give each lane its elements of the result. Returns the innermost loop."""
        row, column = sch.get_loops(sch.get_sblock(OUTPUT))
        if workload.width < BLOCK:
            stretch, block, lane = sch.split(sch.fuse(row, column), [None, 1, BLOCK])
        else:
            piece, block, lane = sch.split(column, [None, config.blocks, BLOCK])
            stretch = sch.fuse(row, piece)
        work_group, turn = sch.split(stretch, [None, config.repeat])
        sch.reorder(lane, turn, block)
        if family.gpu and config.blocks <= _MOST_UNROLLED:
            unroll(sch, block)
        bind_lanes(sch, lane)
        launch(sch, [work_group])
        return block


@template
class Unpad(_Ragged[FlattenAndUnpad, UnpadConfig]):
    """All lanes read the same index, so a row comes in by block reads."""

    config = UnpadConfig
    operators = (FlattenAndUnpad,)

    def define(
        self, workload: FlattenAndUnpad, config: UnpadConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return ragged.gather_rows(workload, inputs[0], inputs[1], finish)

    def schedule(self, sch: s_tir.Schedule, workload: FlattenAndUnpad, config: UnpadConfig, family: Family) -> None:
        self.spread(sch, workload, config, family)


@template
class Pad(_Ragged[PadAndUnflatten, PadConfig]):
    """Sorts the indices, then writes each row of the result once, so that the epilogue sees the zeros too."""

    config = PadConfig
    operators = (PadAndUnflatten,)

    def stages(self, config: PadConfig) -> tuple[str, ...]:
        return ("sort", "rows")

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "owners": (16, 64, 256) if family.gpu else (1, 4)}

    def fit(self, workload: PadAndUnflatten, config: PadConfig) -> PadConfig:
        return dataclasses.replace(super().fit(workload, config), owners=max(1, min(config.owners, workload.rows // 2)))

    def define(
        self, workload: PadAndUnflatten, config: PadConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return ragged.scatter_rows(workload, config.owners, inputs[0], inputs[1], finish)

    def schedule(self, sch: s_tir.Schedule, workload: PadAndUnflatten, config: PadConfig, family: Family) -> None:
        element = self.spread(sch, workload, config, family)
        # TE nests a sum whose length varies in a block of its own, and names the outer one so.
        place(sch, sch.get_sblock("sums_l1"), element)
