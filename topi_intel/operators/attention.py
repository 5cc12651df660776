"""The template of attention. `attention_forms` finds it in a graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te

from ..compute.attention import Tiling, attend
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Expr, Operand, ceil_div
from ..compute.product import largest_divisor
from ..sizes import below, capped, is_open
from ..target import Family
from ..templates.base import Config, Effort, Template
from ..templates.steps import Block, Loop, bind_lanes, bind_parts, extent, launch, place, stage, unroll
from ..templates.tiled import GPU_SPARE
from ..workloads import Attention
from .matching import template

SOFTMAX_FLOPS = 32
"""What one score costs between the products, counted in operations at the device's peak."""
OPEN_BLOCKS, OPEN_CHUNK = 2, 64
"""An open length may be short, and a tile of queries or a chunk of keys costs the same however little it holds."""
LEAST_SUMS = 8
"""Fewer sums in a tile wait for each other's multiply-adds."""


@dataclass(frozen=True)
class AttentionConfig(Config):
    template = "attention"
    blocks: int = 1
    """Blocks of 16 queries in a work-group's tile."""
    keys: int = 1
    """Keys whose scores a sub-group adds up together."""
    rows: int = 1
    columns: int = 1
    """The queries, and the blocks of 16 columns, whose values a sub-group adds up together."""
    split: int = 1
    """Sub-groups that share the keys of a chunk, and then the tile's rows and columns."""
    chunk: int = 64
    """The most keys whose scores exist at once."""
    turns: int = 1
    """Rows by columns that a sub-group does in turn. What is left takes another work-group, and the scores again."""
    staged: bool = True
    """Whether the queries are copied to local memory."""


def _tiling(workload: Attention, config: AttentionConfig) -> Tiling:
    return Tiling(workload, *dataclasses.astuple(config)[:-1])


@template
class AttentionTemplate(Template[Attention, AttentionConfig]):
    """Both products and the softmax between them, in one launch."""

    config = AttentionConfig
    operators = (Attention,)
    takes_open_sizes = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        if family.gpu:
            return dict(keys=(4, 8, 16), rows=(4, 8), columns=(1, 2), split=(4, 8, 16), chunk=(1, 256), turns=(1, 4))
        tiles = dict(blocks=(1, 2, 3, 4), keys=(4, 6, 8, 12), rows=(2, 4, 8), columns=(1, 2, 4))
        return dict(tiles, chunk=(128, 640), turns=(256,))

    def fit(self, workload: Attention, config: AttentionConfig) -> AttentionConfig:
        tiling = _tiling(workload, config)
        rows, queries = largest_divisor(BLOCK, config.rows), tiling.queries.extent
        config = dataclasses.replace(
            config,
            blocks=min(config.blocks, OPEN_BLOCKS if is_open(queries) else max(1, queries // BLOCK)),
            keys=capped(config.keys, ceil_div(workload.key[2], config.split)),
            chunk=min(config.chunk, OPEN_CHUNK) if is_open(workload.key[2]) else config.chunk,
            rows=queries if below(queries, config.rows + 1) else rows,
            columns=ceil_div(tiling.width.count, tiling.tasks[0]),
        )
        tiling = _tiling(workload, config)
        return dataclasses.replace(config, chunk=tiling.chunk, turns=tiling.turns)

    def misfit(self, workload: Attention, config: AttentionConfig, family: Family) -> str | None:
        tiling = _tiling(workload, config)
        if config.split * BLOCK > family.work_group:
            return f"split={config.split} needs a work-group of more than {family.work_group}"
        lines = config.staged * workload.query[3] + tiling.chunk * (2 - _scores_stay(tiling)) + 2 * config.split + 1
        lines = lines * config.blocks + (family.gpu and not family.sub_groups) * config.split * config.keys
        lines += _runs_in_memory(tiling) * 3 * tiling.turns * config.split * config.rows * config.columns
        if lines * BLOCK * 4 > family.local_memory:
            return f"it needs {lines * BLOCK * 4} bytes of local memory, and {family.name} has {family.local_memory}"
        sums = config.rows * config.columns
        kept = 3 * sums * (tiling.chunks != 1 and not _runs_in_memory(tiling))
        scoring = config.keys * (config.blocks + family.gpu) + config.blocks
        registers = kept + max(scoring, sums + config.columns) + (GPU_SPARE if family.gpu else 1)
        if registers > family.registers:
            return f"it needs {registers} registers a lane, and {family.name} has {family.registers}"
        return None

    def effort(self, workload: Attention, config: AttentionConfig) -> Effort:
        tiling = _tiling(workload, config)
        places, keys = math.prod(tiling.places), tiling.chunks * tiling.chunk

        def slowed(across: int, down: int) -> float:
            """By too few sums, and by the reads for each multiply-add."""
            return max(1, LEAST_SUMS / (across * down)) + (across + down) / (4 * across * down)

        scoring = config.blocks * (2 * workload.query[3] * slowed(config.blocks, config.keys) + SOFTMAX_FLOPS)
        sums = tiling.turns * config.split * config.rows * config.columns
        merging = SOFTMAX_FLOPS * sums * tiling.chunks * (tiling.chunks != 1)
        flops = keys * (scoring + 2 * sums * slowed(config.rows, config.columns)) + merging
        return Effort(places * BLOCK * flops, places * config.split)

    def define(
        self, workload: Attention, config: AttentionConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return attend(_tiling(workload, config), dict(zip(workload.inputs, inputs, strict=True)), finish)

    def stored_at(self, workload: Attention, config: AttentionConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return _tiling(workload, config).stored_at(*index)

    def schedule(self, sch: s_tir.Schedule, workload: Attention, config: AttentionConfig, family: Family) -> None:
        tiling, nest = _tiling(workload, config), _Nest(sch, config.split)
        places, *task = sch.get_loops(sch.get_sblock(OUTPUT))
        chunk, lane = places, nest.task(*task)
        if (running := stage(sch, "running")) is not None:
            scope = "shared" if _runs_in_memory(tiling) else "local"
            for position in (1, 2):
                sch.set_scope(running, position, scope)
            _, *task, chunk = place(sch, running, places, scope)
            sch.reorder(chunk, *task)
            lane = nest.task(*task)
            nest.reductions.append((running, chunk))
        nest.weigh(lane, family)
        nest.softmax(chunk, tiling)
        nest.score(chunk, tiling, family)
        nest.stage_queries(places, config.staged)
        nest.finish(places)


def _scores_stay(tiling: Tiling) -> bool:
    """Whether a sub-group has few enough scores to keep them in registers."""
    return tiling.chunk == tiling.split * tiling.keys


def _runs_in_memory(tiling: Tiling) -> bool:
    return tiling.chunks != 1 and tiling.turns > 1


class _Nest:
    """Places the stages from the last to the first. Threads are bound, and reductions started, once all are placed."""

    def __init__(self, sch: s_tir.Schedule, split: int) -> None:
        self.sch, self.split = sch, split
        self.parts: list[Loop] = []
        self.lanes: list[Loop] = []
        self.reductions: list[tuple[Block, Loop]] = []

    def _place(self, name: str, loop: Loop, scope: str = "local") -> list[Loop]:
        return place(self.sch, self.sch.get_sblock(name), loop, scope)

    def _threads(self, part: Loop | None, lane: Loop) -> None:
        self.parts += [] if part is None else [part]
        self.lanes.append(lane)

    def _whole(self, lane: Loop) -> Loop:
        """All 16 lanes, where TVM would cut a loop down to the queries that are read."""
        return self.sch.split(lane, [None, BLOCK], disable_predication=True)[1]

    def task(self, turn: Loop, part: Loop, row: Loop, column: Loop, lane: Loop) -> Loop:
        self.sch.reorder(turn, part, lane, row, column)
        unroll(self.sch, row, column)
        self._threads(part, lane)
        return lane

    def weigh(self, lane: Loop, family: Family) -> None:
        """The second product."""
        sch = self.sch
        *_, row, column, _, key = self._place("weighted", lane)
        keys, key = sch.split(key, [None, largest_divisor(extent(sch, key), 4 if family.gpu else 2)])
        sch.reorder(keys, key, row, column)
        unroll(sch, key, row, column, self._place("values", key)[-2])
        self.reductions.append((sch.get_sblock("weighted"), keys))

    def _fold(self, name: str, chunk: Loop, in_registers: bool) -> None:
        sch = self.sch
        *_, part, block, lane = self._place(name, chunk, "shared")
        lane = self._whole(lane)
        sch.reorder(lane, block)
        *_, own_block, _, key = self._place(f"own_{name}", lane)
        sch.reorder(key, own_block)
        unroll(sch, block, own_block, *[key] * in_registers)
        self._threads(part, lane)
        self.reductions.append((sch.get_sblock(f"own_{name}"), key))

    def _by_keys(self, name: str, chunk: Loop, scope: str, keys: int) -> tuple[Loop, Loop]:
        """A stage with a value for each score. Returns its loop over tiles of keys, and its lanes."""
        *_, key, block, lane = self._place(name, chunk, scope)
        part, tile, key = self.sch.split(key, [self.split, None, keys])
        self.sch.reorder(part, tile, lane, key, block)
        unroll(self.sch, key, block)
        self._threads(part, lane)
        return tile, lane

    def softmax(self, chunk: Loop, tiling: Tiling) -> None:
        """Between the products."""
        self._fold("totals", chunk, in_registers=False)
        self._by_keys("powers", chunk, "shared", tiling.keys if _scores_stay(tiling) else 1)
        for name, scope in (("tops", "shared"), ("peak", "local")):
            if stage(self.sch, name) is not None:
                *_, block, lane = self._place(name, chunk, scope)
                unroll(self.sch, block)
                lane = self._whole(lane)
                # Only the first sub-group stores.
                self._threads(*self.sch.split(lane, [self.split, BLOCK]) if name == "tops" else (None, lane))
        self._fold("peaks", chunk, _scores_stay(tiling))

    def score(self, chunk: Loop, tiling: Tiling, family: Family) -> None:
        """The first product."""
        sch = self.sch
        tile, _ = self._by_keys("scores", chunk, "local" if _scores_stay(tiling) else "shared", tiling.keys)
        *_, key, block, lane, step, k = self._place("products", tile)
        outer, k = sch.split(k, [None, largest_divisor(tiling.depth, BLOCK if family.gpu else 4)])
        sch.reorder(lane, step, outer, k, key, block)
        unroll(sch, k, key, block)
        self._threads(None, lane)
        self.reductions.append((sch.get_sblock("products"), step))
        if not family.gpu:
            sch.compute_inline(sch.get_sblock("line"))
            return
        *_, key, _, position = self._place("line", step, "warp")
        unroll(sch, key)
        self._threads(None, self._whole(position))

    def stage_queries(self, places: Loop, staged: bool) -> None:
        """Transposed, once for all keys."""
        if not staged:
            self.sch.compute_inline(self.sch.get_sblock("queries"))
            return
        _, k, block, lane = self._place("queries", places, "shared")
        part, k = self.sch.split(k, [self.split, None])
        self.sch.reorder(lane, k, block)
        self._threads(part, lane)

    def finish(self, places: Loop) -> None:
        for part in self.parts:
            bind_parts(self.sch, part)
        for lane in self.lanes:
            bind_lanes(self.sch, lane)
        launch(self.sch, [places])
        for block, loop in reversed(self.reductions):
            self.sch.decompose_reduction(block, loop)
