"""FlattenAndUnpad and PadAndUnflatten: a sub-group moves a stretch of one row, in blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import ir, relax, s_tir, te, tirx

from ..dtypes import DTYPES
from ..ir import binds_threads, collect
from ..lowering.lanes import is_call
from ..target import Family
from ..workloads import FlattenAndUnpad, PadAndUnflatten, Ragged, Workload
from .anchor import anchor
from .base import Config, Effort, Template
from .gemm.tiling import largest_divisor
from .imperative import Array, Routine, statements
from .matching import Graph, matcher, template
from .operand import BLOCK, Expr, Operand, ceil_div, unravel
from .output import OUTPUT, Finish
from .steps import Loop, bind_lanes, compute_at, launch, unroll

WORKLOAD = "topi_intel.workload"
"""Block annotation: the block is all of this workload, so that a template may stand in for it."""


def _valid(index: Expr, rows: int) -> Expr:
    """Tested in the index's own type: cut to 32 bits, a huge one could pass."""
    return tirx.all(index >= 0, index < rows)


def picked_row(unpad: FlattenAndUnpad, data: Operand, index: Expr, rest: Sequence[Expr]) -> Expr:
    value = data.read(*unravel(index.astype("int32"), unpad.dims), *rest)
    return tirx.if_then_else(_valid(index, unpad.rows), value, tirx.const(0, unpad.dtype))


def gather_rows(unpad: FlattenAndUnpad, data: Operand, indices: Operand, finish: Finish) -> te.Tensor:
    """FlattenAndUnpad as a matrix of rows."""

    def element(row: Expr, column: Expr) -> Expr:
        rest = unravel(column, unpad.data[2:])
        return finish(picked_row(unpad, data, indices.read(row), rest), (row, *rest))

    return te.compute((unpad.count, unpad.width), element, name=OUTPUT)


def _sorted_by_row(pad: PadAndUnflatten, owners: int, indices: Operand) -> list[te.Tensor]:
    """A stable counting sort: `order[ends[row] - counts[row] : ends[row]]` are the positions that name a row.

    Each owner has a range of rows to itself and reads all the indices. That takes no atomics, and sums come out the
    same on every run.
    """
    span = ceil_div(pad.rows, owners)

    def sort(code: Routine, counts: Array, ends: Array, order: Array) -> None:
        @contextlib.contextmanager
        def named_row(k: Expr, low: Expr, high: Expr) -> Iterator[Expr]:
            row = indices.read(k).astype("int32")
            with code.when(tirx.all(_valid(indices.read(k), pad.rows), row >= low, row < high)):
                yield row

        # A schedule cannot reach the loops of an extern stage, so this one is bound here.
        with code.threads(owners, "blockIdx.x") as owner:
            first = owner * span
            ends[first] = 0
            with code.loop(span, "row") as offset:
                counts[first + offset] = 0
            with code.loop(pad.count, "k") as k:
                with named_row(k, 0, first):
                    ends[first] += 1
                with named_row(k, first, first + span) as row:
                    counts[row] += 1
            with code.loop(span - 1, "row") as offset:
                ends[first + offset + 1] = ends[first + offset] + counts[first + offset]
            with code.loop(pad.count, "k") as k, named_row(k, first, first + span) as row:
                order[ends[row]] = k
                ends[row] += 1

    shapes = [(owners * span,), (owners * span,), (pad.count,)]
    # The indices are a parameter of the function, so no stage has to run before this one.
    return list(te.extern(shapes, [], lambda _, outputs: statements(sort, outputs), name="order", dtype=["int32"] * 3))


def scatter_rows(pad: PadAndUnflatten, owners: int, data: Operand, indices: Operand, finish: Finish) -> te.Tensor:
    """PadAndUnflatten as a matrix of rows, each of which gathers what is aimed at it. Halves add up in float32."""
    counts, ends, order = _sorted_by_row(pad, owners, indices)
    accumulator = DTYPES[pad.dtype].accumulator

    def add_up(row: Expr, column: Expr) -> Expr:
        # TVM starts a sum in its first iteration, so there must be one.
        repeat = te.reduce_axis((0, tirx.max(counts(row), 1)), "repeat")
        term = data.read(order(ends(row) - counts(row) + repeat), *unravel(column, pad.data[1:])).astype(accumulator)
        return te.sum(tirx.if_then_else(counts(row) > 0, term, tirx.const(0, accumulator)), axis=repeat)

    sums = te.compute((pad.rows, pad.width), add_up, name="sums")

    def element(row: Expr, column: Expr) -> Expr:
        return finish(sums(row, column).astype(pad.dtype), (*unravel(row, pad.dims), *unravel(column, pad.data[1:])))

    return te.compute(sums.shape, element, name=OUTPUT)


@matcher("call_tir")
def _marked(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """An unscheduled function that is one of the two public definitions, of its data and then its indices."""
    func = graph.function(call)
    if func is None or len(func.params) != 3 or len(call.args) != 2:
        return None
    blocks = [block for block in collect(func.body, s_tir.SBlock) if block.name_hint != "root"]
    if len(blocks) != 1 or WORKLOAD not in blocks[0].annotations or binds_threads(func):
        return None
    (choice,) = (each for each in collect(blocks[0].body, ir.Call) if is_call(each, "if_then_else"))
    if not all(load.source.same_as(func.params[1]) for load in collect(choice.args[0], ir.TensorLoad)):
        return None
    workload = Workload.from_json(json.loads(str(blocks[0].annotations[WORKLOAD])))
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
        return gather_rows(workload, inputs[0], inputs[1], finish)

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
        return scatter_rows(workload, config.owners, inputs[0], inputs[1], finish)

    def schedule(self, sch: s_tir.Schedule, workload: PadAndUnflatten, config: PadConfig, family: Family) -> None:
        element = self.spread(sch, workload, config, family)
        # TE nests a sum whose length varies in a block of its own, and names the outer one so.
        compute_at(sch, sch.get_sblock("sums_l1"), element)
