"""Attention on the matrix engines."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import s_tir, te

from ..compute.engine_attention import COPY, KEYS, PASSES, EngineTiling, attend
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Expr, Operand, ceil_div
from ..lowering.engines import LARGE_REGISTERS, ROWS, WORDS, Engine
from ..sizes import capped, is_open
from ..target import MATRIX_ENGINES, Family
from ..templates import engines
from ..templates.base import Config, Effort, Template
from ..templates.steps import Loop, bind_lanes, bind_parts, launch, place, unroll
from ..workloads import Attention
from .matching import template


@dataclass(frozen=True)
class EngineAttentionConfig(Config):
    template = "attention_dpas"
    lanes: int = field(default=16, metadata={"choices": (8, 16)})
    slices: int = 1
    """Queries of one lane."""
    columns: int = 1
    """Blocks of 16 columns of the values in a tile. What is left takes another work-group, and the scores again."""
    split: int = 1
    """Sub-groups that each take a part of the keys."""


def _tiling(workload: Attention, config: EngineAttentionConfig) -> EngineTiling:
    return EngineTiling(workload, Engine("float16", config.lanes), config.slices, config.columns, config.split)


def _registers(tiling: EngineTiling) -> int:
    """For each slice the sums, the queries, and a chunk's scores, masks and powers; and the chunk's values."""
    masks = KEYS // 2 * (bool(tiling.attention.bias) + bool(tiling.attention.mask))
    each = tiling.fragments * ROWS + tiling.steps * WORDS + KEYS + masks + WORDS
    return tiling.slices * each + tiling.fragments * ROWS * WORDS // tiling.engine.lanes + engines.SPARE


def _part_bytes(tiling: EngineTiling) -> int:
    return tiling.split * (tiling.fragments * ROWS + 1) * (tiling.queries + 1) * 4


@template
class AttentionOnEngines(Template[Attention, EngineAttentionConfig]):
    """A launch puts keys and values in the order of reading. A second does both products and the softmax."""

    config = EngineAttentionConfig
    operators = (Attention,)
    requires = frozenset({MATRIX_ENGINES})
    lanes = (8, 16)
    takes_open_sizes = True

    def stages(self, config: EngineAttentionConfig) -> tuple[str, ...]:
        return COPY, "product"

    def declines(self, workload: Attention) -> str | None:
        return None if workload.dtype == "float16" else "it takes only float16"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(lanes=[min(family.lanes)], slices=(1, 2), columns=(1, 2, 4, 6), split=(1, 2, 4, 8))

    def defaults(self, family: Family) -> Mapping[EngineAttentionConfig, float]:
        return {self.config(lanes=min(family.lanes)): 0.5}

    def fit(self, workload: Attention, config: EngineAttentionConfig) -> EngineAttentionConfig:
        tiling = _tiling(workload, config)
        return dataclasses.replace(
            config,
            slices=capped(config.slices, ceil_div(workload.query[2], config.lanes)),
            columns=ceil_div(workload.value[3], tiling.places[3] * BLOCK),
            split=config.split if is_open(tiling.turns) else ceil_div(workload.key[2], tiling.turns * KEYS),
        )

    def misfit(self, workload: Attention, config: EngineAttentionConfig, family: Family) -> str | None:
        tiling = _tiling(workload, config)
        return engines.beyond(family, config.lanes, config.split, _part_bytes(tiling), _registers(tiling))

    def effort(self, workload: Attention, config: EngineAttentionConfig) -> Effort:
        tiling = _tiling(workload, config)
        places = math.prod(tiling.places)
        dpas = tiling.turns * config.slices * (len(PASSES) * tiling.steps * KEYS // ROWS + tiling.fragments)
        flops = places * config.split * dpas * 2 * ROWS * KEYS * config.lanes / engines.SPEEDUP
        traffic = 2 * math.prod(tiling.copy_shape[:-1]) * engines.STEP_BYTES + engines.LAUNCH_BYTES
        traffic += int(engines.PART_BYTES * places * _part_bytes(tiling))
        return Effort(flops, places * config.split * engines.THREADS_TO_FILL, traffic, _registers(tiling))

    def define(
        self, workload: Attention, config: EngineAttentionConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return attend(_tiling(workload, config), dict(zip(workload.inputs, inputs, strict=True)), finish)

    def stored_at(self, workload: Attention, config: EngineAttentionConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return _tiling(workload, config).stored_at(*index)

    def schedule(self, sch: s_tir.Schedule, workload: Attention, config: EngineAttentionConfig, family: Family) -> None:
        """Stages are placed from the last to the first."""
        tiling = _tiling(workload, config)
        places, query, column = sch.get_loops(sch.get_sblock(OUTPUT))
        storing, _ = sch.split(query, [config.split, None])
        piece, lane = sch.split(column, [None, config.lanes])
        unroll(sch, piece)
        weighing, second = _weigh(sch, places, tiling)
        second_step = _score(sch, second, PASSES[1])
        searching, first = _find_peaks(sch, places)
        first_step = _score(sch, first, PASSES[0])
        _by_lanes(sch, *place(sch, sch.get_sblock("queries"), places)[1:])

        bind_lanes(sch, lane)
        for part in (storing, weighing, searching):
            bind_parts(sch, part)
        launch(sch, [places])
        _by_lanes(sch, *sch.get_loops(sch.decompose_reduction(sch.get_sblock("own_peaks"), first))[-2:])
        for name, loop in (("first_products", first_step), ("second_products", second_step), ("sums", second)):
            engines.tensorize(sch, sch.get_sblock(name), loop, tiling.engine)
        if _registers(tiling) > engines.REGISTERS:
            sch.annotate(second, LARGE_REGISTERS, 1)
        engines.copy(sch, COPY)


def _by_lanes(sch: s_tir.Schedule, *loops: Loop) -> None:
    """The last loop is the lanes, and the others count registers."""
    unroll(sch, *loops[:-1])
    bind_lanes(sch, loops[-1])


def _weigh(sch: s_tir.Schedule, places: Loop, tiling: EngineTiling) -> tuple[Loop, Loop]:
    """The second product, whose sums turn in local memory so that a lane stores a column. Returns parts and turns."""
    parts = sch.get_sblock("parts")
    _, part, row, query = place(sch, parts, places, "shared")
    # An odd pitch spreads a column over the banks.
    sch.storage_align(parts, 0, -2, 2, 1)
    _by_lanes(sch, row, *sch.split(query, [None, tiling.engine.lanes]))
    *_, piece, fragment, row, lane, turn, word, k = place(sch, sch.get_sblock("sums"), part)
    sch.reorder(turn, fragment, piece, row, lane, word, k)
    unroll(sch, fragment, piece)
    engines.load(sch, *place(sch, sch.get_sblock("values"), turn)[-2:])
    _by_lanes(sch, *place(sch, sch.get_sblock("powers"), turn)[-3:])
    return part, turn


def _find_peaks(sch: s_tir.Schedule, places: Loop) -> tuple[Loop, Loop]:
    """Each sub-group finds the greatest of its scores, and reads the others'. Returns parts and turns."""
    _by_lanes(sch, *place(sch, sch.get_sblock("peak"), places)[-2:])
    _, part, *queries = place(sch, sch.get_sblock("peaks"), places, "shared")
    _by_lanes(sch, *queries)
    *_, piece, lane, turn, key = place(sch, sch.get_sblock("own_peaks"), part)
    sch.reorder(turn, piece, key, lane)
    _by_lanes(sch, piece, key, lane)
    return part, turn


def _score(sch: s_tir.Schedule, turn: Loop, name: str) -> Loop:
    """The first product of one chunk. Returns its loop over steps."""
    *_, piece, fragment, row, lane, step, word, k = place(sch, sch.get_sblock(f"{name}_products"), turn)
    sch.reorder(step, piece, fragment, row, lane, word, k)
    unroll(sch, step, piece, fragment)
    engines.load(sch, *place(sch, sch.get_sblock(f"{name}_keys"), step)[-2:])
    return step
