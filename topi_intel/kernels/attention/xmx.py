"""Flash attention on XMX. In both products a lane is a query, so no value ever changes lanes.

    scores[key, query] = keys[key] . queries[query]
    sums[column, query] = values.T[column] . exponentials.T[query]

A first pass over the keys finds each query's row maximum, and a second computes the scores again. The extra `dpas` are
cheaper than rescaling the accumulators, as an online softmax must.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import s_tir, te, tirx

from ...dtypes import HALVES
from ...lowering.dpas import LARGE_REGISTERS, ROWS, WORDS, Dpas
from ...lowering.even_threads import FUSED_LANES
from ...lowering.words import word
from ...shapes.sizes import capped, is_open
from ...target import MATRIX_ENGINES, Family
from ...workloads import Attention
from ..arithmetic import reduced, tree
from ..base import Config, Effort, Template
from ..bounded_loops import bound, chunks_needed
from ..gemm.xmx import (
    SPEEDUP,
    copy,
    declines_resources,
    joined,
    load,
    read_item,
    staged,
    tensorize,
)
from ..gemm.xmx_cost import REGISTERS, SPARE, STEP_BYTES
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div, unravel
from ..output import OUTPUT, Finish
from ..steps import Loop, bind_lanes, bind_parts, compute_at, launch, unroll
from .simd import LOWEST, masked, normalised

THREADS_TO_FILL = 4
"""An XMX unit serves 8 threads, and is taken to be kept busy by one in this many."""
PART_BYTES = 0.125
"""What passing a byte of a split sum through local memory costs, in bytes from global memory."""
LAUNCH_BYTES = 2**19
"""Cost of one more launch, in bytes from global memory."""
COPY = "chunks"
KEYS = 16
"""Keys in a chunk: the depth of one `dpas` of the second product."""
PASSES = ("first", "second")

Inputs = Mapping[str, Operand]


@dataclass(frozen=True)
class XmxTiling:
    """A work-group takes one head, one tile of its queries and one tile of the values' columns."""

    attention: Attention
    dpas: Dpas
    slices: int
    """Queries of one lane. A *slice* is one query for each lane."""
    columns: int
    """Blocks of 16 columns of the values in a tile."""
    split: int

    @property
    def queries(self) -> int:
        return self.slices * self.dpas.lanes

    @property
    def width(self) -> int:
        return self.columns * BLOCK

    @property
    def fragments(self) -> int:
        """Accumulator blocks of 8 columns. The last multiplies by ones, which yields the softmax's denominator."""
        return self.width // ROWS + 1

    @property
    def steps(self) -> int:
        """The `dpas` steps along the depth in the first product."""
        return ceil_div(self.attention.query[3], self.dpas.depth)

    @property
    def turns(self) -> int:
        """Chunks of one sub-group. Sub-groups take them in turn, so that a causal mask leaves each about as many."""
        return ceil_div(self.attention.key[2], KEYS * self.split)

    @property
    def grid(self) -> Shape:
        batch, heads, queries, _ = self.attention.query
        return batch, heads, ceil_div(queries, self.queries), ceil_div(self.attention.value[3], self.width)

    @property
    def copy_shape(self) -> Shape:
        """For each chunk, the rows of its keys step by step, then those of its values tile by tile."""
        rows = self.steps * KEYS + self.grid[3] * self.fragments * ROWS
        return *self.attention.key[:2], self.turns * self.split, rows, self.dpas.lanes

    @property
    def skips(self) -> bool:
        """Whether chunks that a causal mask hides are left out. DG2's threads run `dpas` in pairs, in step."""
        return self.attention.causal is not None and self.turns != 1 and self.dpas.lanes != FUSED_LANES

    def key_at(self, chunk: Expr, key: Expr) -> Expr:
        """A chunk's key. The last chunk may repeat keys, which changes no row maximum; their values are zeroed."""
        return _nth(chunk, KEYS, key, self.attention.key[2])

    def is_new(self, chunk: Expr, key: Expr) -> Expr:
        """Whether a chunk's key is not a repeat."""
        return _is_new(chunk, KEYS, key, self.attention.key[2])

    def query_at(self, group_id: Expr, piece: Expr, lane: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, head and query."""
        image, head, tile, _ = unravel(group_id, self.grid)
        return image, head, _nth(tile, self.queries, piece * self.dpas.lanes + lane, self.attention.query[2])

    def result_at(self, group_id: Expr, query: Expr, column: Expr) -> list[Expr]:
        image, head, row = self.query_at(group_id, 0, query)
        return [image, row, head, group_id % self.grid[3] * self.width + column]

    def stored_at(self, group_id: Expr, query: Expr, column: Expr) -> list[Expr]:
        """An index in the result. It is out of range, and so not stored, for a query that an earlier tile has."""
        image, *rest = self.result_at(group_id, query, column)
        own = _is_new(unravel(group_id, self.grid)[2], self.queries, query, self.attention.query[2])
        return [tirx.Select(own, image, self.attention.query[0]), *rest]


def _nth(tile: Expr, size: int, offset: Expr, extent: int) -> Expr:
    """An index in a tile. A partial last tile overlaps the one before if it can, so a mask stays one block read."""
    if _may_overhang(size, extent):
        return tirx.min(tile * size + offset, extent - 1)
    return tirx.min(tile * size, extent - size) + offset


def _is_new(tile: Expr, size: int, offset: Expr, extent: int) -> Expr:
    if _may_overhang(size, extent):
        return tile * size + offset < extent
    return _nth(tile, size, offset, extent) >= tile * size


def _may_overhang(size: int, extent: int) -> bool:
    return is_open(extent) or extent < size


def _copy(tiling: XmxTiling, inputs: Inputs) -> Callable[..., Expr]:
    """Keys and transposed values in the order of reading, and a reader `(group_id, chunk, row, lane)`."""
    attention, dpas, key_rows = tiling.attention, tiling.dpas, tiling.steps * KEYS

    def value(image: Expr, head: Expr, chunk: Expr, key: Expr, row: Expr) -> Expr:
        tile, column = unravel(row, (tiling.grid[3], tiling.fragments * ROWS))
        at, new = (image, head, tiling.key_at(chunk, key), tile * tiling.width + column), tiling.is_new(chunk, key)
        own = inputs["value"].guarded(*at, fill=0, where=[new])
        return tirx.if_then_else(column < tiling.width, own, new.astype(dpas.dtype))

    def element(image: Expr, head: Expr, chunk: Expr, row: Expr, lane: Expr) -> Expr:
        at = image, head, tiling.key_at(chunk, row % KEYS), row // KEYS * dpas.lanes + lane
        keys = (lane * dpas.per_item + part for part in range(dpas.per_item))
        values = joined([value(image, head, chunk, key, row - key_rows) for key in keys])
        return tirx.if_then_else(row < key_rows, read_item(dpas, inputs["key"], 3, at), values)

    copy = staged(COPY, tiling.copy_shape, element)

    def read(group_id: Expr, *index: Expr) -> Expr:
        image, head, _, _ = unravel(group_id, tiling.grid)
        return copy(image, head // (attention.query[1] // attention.key[1]), *index)

    return read


def _scales_late(attention: Attention) -> bool:
    """Whether the scale can be merged into the exponential's factor: nothing before that needs scaled scores."""
    return attention.scale > 0 and not (attention.bias or attention.mask or attention.softcap or attention.sink)


def _scores(
    tiling: XmxTiling, inputs: Inputs, queries: te.Tensor, copy: Callable[..., Expr], name: str
) -> Callable[..., Expr]:
    """One pass's stages, and a reader `(group_id, chunk, slice, key, lane)`."""
    attention, dpas = tiling.attention, tiling.dpas
    chunks = math.prod(tiling.grid), tiling.turns * tiling.split

    def product(group_id: Expr, chunk: Expr, piece: Expr, fragment: Expr, row: Expr, lane: Expr) -> Expr:
        step, at, k = over = _axes(step=tiling.steps, word=WORDS, k=dpas.per_word)
        items = functools.partial(keys, group_id, chunk, step, fragment * ROWS + row)
        return te.sum(dpas.term(items, queries(group_id, step, piece, at, lane), at, k), axis=over)

    def score(group_id: Expr, chunk: Expr, piece: Expr, key: Expr, lane: Expr) -> Expr:
        image, head, query = tiling.query_at(group_id, piece, lane)
        value = products(group_id, chunk, piece, key // ROWS, key % ROWS, lane)
        value = value if _scales_late(attention) else value * tirx.const(attention.scale, "float32")
        return masked(attention, inputs, value, (image, head, tiling.key_at(chunk, key), query))

    keys = te.compute(
        (*chunks, tiling.steps, KEYS, dpas.lanes),
        lambda group_id, chunk, step, key, lane: copy(group_id, chunk, step * KEYS + key, lane),
        f"{name}_keys",
    )
    products = te.compute((*chunks, tiling.slices, KEYS // ROWS, ROWS, dpas.lanes), product, f"{name}_products")
    return score


def _axes(**extents: int) -> list[Expr]:
    return [te.reduce_axis((0, extent), name) for name, extent in extents.items()]


def _larger(a: Expr, b: Expr) -> Expr:
    """`fmax` is one instruction. It ignores a NaN, which still reaches the result through its exponential."""
    return tirx.call_pure_extern("float32", "fmax", a, b)


def _row_maximum(tiling: XmxTiling, score: Callable[..., Expr]) -> Callable[..., Expr]:
    """The first pass's stages, and a reader `(group_id, slice, lane)` of each query's row maximum."""

    def own(group_id: Expr, part: Expr, piece: Expr, lane: Expr) -> Expr:
        turn, key = over = _axes(turn=tiling.turns, key=KEYS)
        return reduced(_larger, LOWEST, score(group_id, turn * tiling.split + part, piece, key, lane), over)

    def of_all(group_id: Expr, *query: Expr) -> Expr:
        return tree(_larger, [part_maxima(group_id, part, *query) for part in range(tiling.split)])

    grid, queries = math.prod(tiling.grid), (tiling.slices, tiling.dpas.lanes)
    own_maxima = te.compute((grid, tiling.split, *queries), own, "own_maxima")
    part_maxima = te.compute(own_maxima.shape, lambda *index: own_maxima(*index), "part_maxima")
    return of_all


def attend(tiling: XmxTiling, inputs: Inputs, finish: Finish) -> te.Tensor:
    """The result by work-group, query and column; see `XmxTiling.stored_at`."""
    attention, dpas, lanes = tiling.attention, tiling.dpas, tiling.dpas.lanes
    grid, chunks, rows = math.prod(tiling.grid), tiling.turns * tiling.split, tiling.fragments * ROWS
    factor = tirx.const(math.log2(math.e) * (attention.scale if _scales_late(attention) else 1), "float32")

    def query(group_id: Expr, step: Expr, piece: Expr, at: Expr, lane: Expr) -> Expr:
        # A `dpas` column packs two halves in a word, which is how the 8-lane form packs its rows.
        index = *tiling.query_at(group_id, piece, lane), step * WORDS + at
        return read_item(Dpas(dpas.dtype, WORDS), inputs["query"], 3, index)

    def exponential(group_id: Expr, chunk: Expr, piece: Expr, at: Expr, lane: Expr) -> Expr:
        # Rounding to half hides the error of the hardware's approximate exponential.
        shifted = (
            second(group_id, chunk, piece, at * 2 + k, lane) - row_maximum(group_id, piece, lane) for k in range(2)
        )
        return word([tirx.call_pure_extern("float32", "native_exp2", x * factor).astype(dpas.dtype) for x in shifted])

    def value(group_id: Expr, chunk: Expr, row: Expr, lane: Expr) -> Expr:
        return copy(group_id, chunk, tiling.steps * KEYS + group_id % tiling.grid[3] * rows + row, lane)

    def product(group_id: Expr, part: Expr, piece: Expr, fragment: Expr, row: Expr, lane: Expr) -> Expr:
        turn, at, k = over = _axes(turn=tiling.turns, word=WORDS, k=dpas.per_word)
        chunk = turn * tiling.split + part
        items = functools.partial(values, group_id, chunk, fragment * ROWS + row)
        return te.sum(dpas.term(items, exponentials(group_id, chunk, piece, at, lane), at, k), axis=over)

    def element(group_id: Expr, query: Expr, column: Expr) -> Expr:
        def added(row: Expr) -> Expr:
            return tree(operator.add, [parts(group_id, part, row, query) for part in range(tiling.split)])

        at = tiling.result_at(group_id, query, column)
        largest = maximum(group_id, query // lanes, query % lanes)
        return finish(normalised(attention, inputs, at[2], added(column), added(tiling.width), largest), at)

    copy = _copy(tiling, inputs)
    queries = te.compute((grid, tiling.steps, tiling.slices, WORDS, lanes), query, "queries")
    first, second = (_scores(tiling, inputs, queries, copy, name) for name in PASSES)
    maximum = _row_maximum(tiling, first)
    row_maximum = te.compute((grid, tiling.slices, lanes), lambda *index: maximum(*index), "row_maximum")
    exponentials = te.compute((grid, chunks, tiling.slices, WORDS, lanes), exponential, "exponentials")
    values = te.compute((grid, chunks, rows, lanes), value, "values")
    sums = te.compute((grid, tiling.split, tiling.slices, tiling.fragments, ROWS, lanes), product, "sums")
    parts = te.compute(
        (grid, tiling.split, rows, tiling.queries),
        lambda group_id, part, row, query: sums(group_id, part, query // lanes, row // ROWS, row % ROWS, query % lanes),
        "parts",
    )

    def visible_chunks(group_id: Expr) -> Expr:
        return (tiling.query_at(group_id, tiling.slices - 1, lanes - 1)[2] + attention.causal) // KEYS + 1

    attrs = chunks_needed(visible_chunks) if tiling.skips else None
    return te.compute((grid, tiling.queries, tiling.width), element, OUTPUT, attrs=attrs)


@dataclass(frozen=True)
class XmxAttentionConfig(Config):
    template = "attention_dpas"
    lanes: int = field(default=16, metadata={"choices": (8, 16)})
    slices: int = 1
    """Queries of one lane."""
    columns: int = 1
    """Blocks of 16 columns of the values in a tile. Further tiles recompute the scores."""
    split: int = 1
    """Sub-groups that each take a part of the keys."""


def _tiling(workload: Attention, config: XmxAttentionConfig) -> XmxTiling:
    return XmxTiling(workload, Dpas(workload.dtype, config.lanes), config.slices, config.columns, config.split)


def _registers(tiling: XmxTiling) -> int:
    """A lane's registers: each slice's accumulators, queries, scores, masks and exponentials, and a chunk's values."""
    masks = KEYS // 2 * (bool(tiling.attention.bias) + bool(tiling.attention.mask))
    each = tiling.fragments * ROWS + tiling.steps * WORDS + KEYS + masks + WORDS
    return tiling.slices * each + tiling.fragments * ROWS * WORDS // tiling.dpas.lanes + SPARE


def _part_bytes(tiling: XmxTiling) -> int:
    return tiling.split * (tiling.fragments * ROWS + 1) * (tiling.queries + 1) * 4


@template
class XmxAttention(Template[Attention, XmxAttentionConfig]):
    """A launch puts keys and values in the order of reading. A second does both products and the softmax."""

    config = XmxAttentionConfig
    operators = (Attention,)
    requires = frozenset({MATRIX_ENGINES})
    lanes = (8, 16)
    takes_open_sizes = True

    def stages(self, config: XmxAttentionConfig) -> tuple[str, ...]:
        return COPY, "product"

    def declines(self, workload: Attention) -> str | None:
        return None if workload.dtype in HALVES else "it takes only float16, bfloat16"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(lanes=[min(family.lanes)], slices=(1, 2), columns=(1, 2, 4, 6), split=(1, 2, 4, 8))

    def defaults(self, family: Family) -> Mapping[XmxAttentionConfig, float]:
        return {self.config(lanes=min(family.lanes)): 0.5}

    def fit(self, workload: Attention, config: XmxAttentionConfig) -> XmxAttentionConfig:
        tiling = _tiling(workload, config)
        split = config.split if is_open(tiling.turns) else ceil_div(workload.key[2], tiling.turns * KEYS)
        return dataclasses.replace(
            config,
            slices=capped(config.slices, ceil_div(workload.query[2], config.lanes)),
            columns=ceil_div(workload.value[3], tiling.grid[3] * BLOCK),
            split=split + split % 2 * (config.lanes == FUSED_LANES),  # DG2 needs an even count of threads.
        )

    def misfit(self, workload: Attention, config: XmxAttentionConfig, family: Family) -> str | None:
        tiling = _tiling(workload, config)
        return declines_resources(family, config.lanes, config.split, _part_bytes(tiling), _registers(tiling))

    def effort(self, workload: Attention, config: XmxAttentionConfig) -> Effort:
        tiling = _tiling(workload, config)
        grid = math.prod(tiling.grid)
        dpas = tiling.turns * config.slices * (len(PASSES) * tiling.steps * KEYS // ROWS + tiling.fragments)
        flops = grid * config.split * dpas * 2 * ROWS * KEYS * config.lanes / SPEEDUP
        traffic = 2 * math.prod(tiling.copy_shape[:-1]) * STEP_BYTES + LAUNCH_BYTES
        traffic += int(PART_BYTES * grid * _part_bytes(tiling))
        return Effort(flops, grid * config.split * THREADS_TO_FILL, traffic, _registers(tiling))

    def define(
        self, workload: Attention, config: XmxAttentionConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return attend(_tiling(workload, config), dict(zip(workload.inputs, inputs, strict=True)), finish)

    def stored_at(self, workload: Attention, config: XmxAttentionConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return _tiling(workload, config).stored_at(*index)

    def schedule(self, sch: s_tir.Schedule, workload: Attention, config: XmxAttentionConfig, family: Family) -> None:
        """Stages are scheduled from the last to the first."""
        tiling = _tiling(workload, config)
        grid, query, column = sch.get_loops(sch.get_sblock(OUTPUT))
        storing, _ = sch.split(query, [config.split, None])
        piece, lane = sch.split(column, [None, config.lanes])
        unroll(sch, piece)
        weighing, second = _weigh(sch, grid, tiling)
        second_step = _score(sch, second, PASSES[1])
        searching, first = _find_row_maxima(sch, grid)
        first_step = _score(sch, first, PASSES[0])
        _by_lanes(sch, *compute_at(sch, sch.get_sblock("queries"), grid)[1:])

        bind_lanes(sch, lane)
        for part in (storing, weighing, searching):
            bind_parts(sch, part)
        launch(sch, [grid])
        _by_lanes(sch, *sch.get_loops(sch.decompose_reduction(sch.get_sblock("own_maxima"), first))[-2:])
        for name, loop in (("first_products", first_step), ("second_products", second_step), ("sums", second)):
            tensorize(sch, sch.get_sblock(name), loop, tiling.dpas)
        if _registers(tiling) > REGISTERS:
            sch.annotate(second, LARGE_REGISTERS, 1)
        for turn in (first, second) if tiling.skips else ():
            bound(sch, turn)
        copy(sch, COPY)


def _by_lanes(sch: s_tir.Schedule, *loops: Loop) -> None:
    """Binds the last loop to the lanes, and unrolls the others so that their values stay in registers."""
    unroll(sch, *loops[:-1])
    bind_lanes(sch, loops[-1])


def _weigh(sch: s_tir.Schedule, grid: Loop, tiling: XmxTiling) -> tuple[Loop, Loop]:
    """The second product, transposed through local memory for the store. Returns its sub-group and chunk loops."""
    parts = sch.get_sblock("parts")
    _, part, row, query = compute_at(sch, parts, grid, "shared")
    # An odd pitch spreads a column over the banks.
    sch.storage_align(parts, 0, -2, 2, 1)
    _by_lanes(sch, row, *sch.split(query, [None, tiling.dpas.lanes]))
    *_, piece, fragment, row, lane, turn, word, k = compute_at(sch, sch.get_sblock("sums"), part)
    sch.reorder(turn, fragment, piece, row, lane, word, k)
    unroll(sch, fragment, piece)
    load(sch, *compute_at(sch, sch.get_sblock("values"), turn)[-2:])
    _by_lanes(sch, *compute_at(sch, sch.get_sblock("exponentials"), turn)[-3:])
    return part, turn


def _find_row_maxima(sch: s_tir.Schedule, grid: Loop) -> tuple[Loop, Loop]:
    """The first pass: each sub-group's row maxima, joined in local memory. Returns its sub-group and chunk loops."""
    _by_lanes(sch, *compute_at(sch, sch.get_sblock("row_maximum"), grid)[-2:])
    _, part, *queries = compute_at(sch, sch.get_sblock("part_maxima"), grid, "shared")
    _by_lanes(sch, *queries)
    *_, piece, lane, turn, key = compute_at(sch, sch.get_sblock("own_maxima"), part)
    sch.reorder(turn, piece, key, lane)
    _by_lanes(sch, piece, key, lane)
    return part, turn


def _score(sch: s_tir.Schedule, turn: Loop, name: str) -> Loop:
    """The first product of one chunk. Returns its loop over steps."""
    *_, piece, fragment, row, lane, step, word, k = compute_at(sch, sch.get_sblock(f"{name}_products"), turn)
    sch.reorder(step, piece, fragment, row, lane, word, k)
    unroll(sch, step, piece, fragment)
    load(sch, *compute_at(sch, sch.get_sblock(f"{name}_keys"), step)[-2:])
    return step
