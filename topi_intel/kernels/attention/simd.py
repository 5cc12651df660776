"""Flash attention in float32, with an online softmax: only the scores of one tile of queries and one key chunk exist.

In the first product a lane is a query, so the softmax needs nothing from another lane. The exponentials go through
local memory, and in the second product a lane is a column of the values. So no key, value or result is transposed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import s_tir, te, tirx

from ...shapes.sizes import below, capped, is_open
from ...target import Family
from ...workloads import Attention
from ..arithmetic import larger, reduced, tree
from ..base import Config, Effort, Template
from ..bounded_loops import bound, chunks_needed
from ..gemm.simd import GPU_SPARE
from ..gemm.tiling import Span, largest_divisor
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div, let, round_up, unravel
from ..output import OUTPUT, Finish
from ..steps import Block, Loop, bind_lanes, bind_parts, compute_at, extent, launch, stage, unroll

LOWEST = tirx.const(float(np.finfo(np.float32).min), "float32")
"""The initial row maximum. From minus infinity, a chunk whose keys are all masked would give NaN."""
_MINUS_INFINITY = tirx.const(-math.inf, "float32")
_ZERO = tirx.const(0, "float32")


@dataclass(frozen=True)
class Tiling:
    """A work-group takes one head, one tile of its queries, and some *tasks*: register tiles of the second product."""

    attention: Attention
    blocks: int
    """Blocks of 16 queries in a tile."""
    keys: int
    rows: int
    columns: int
    """A task is `rows` queries by `columns` blocks of 16 columns of the values."""
    split: int
    longest: int
    """The most keys in a chunk."""
    most_turns: int

    @property
    def packed_heads(self) -> int:
        """Heads in one tile. Those that share their keys are packed if one has too few queries for the lanes."""
        return self.attention.query[1] // self.attention.key[1] if below(self.attention.query[2], BLOCK) else 1

    @property
    def queries(self) -> Span:
        count = self.packed_heads * self.attention.query[2]
        return Span(count, capped(self.blocks * BLOCK, count))

    @property
    def width(self) -> Span:
        return Span(self.attention.value[3], min(self.attention.value[3], BLOCK))

    @property
    def tasks(self) -> Shape:
        return ceil_div(self.width.count, self.columns), ceil_div(self.queries.size, self.rows)

    @property
    def turns(self) -> int:
        """Tasks of one sub-group. A work-group takes at least 16 queries, since its lanes score that many anyway."""
        least = ceil_div(min(BLOCK, self.queries.size), self.rows * self.split)
        return min(max(self.most_turns, least), ceil_div(math.prod(self.tasks), self.split))

    @property
    def grid(self) -> Shape:
        """The work-groups, by batch, head, tile of queries and set of tasks."""
        batch, heads, *_ = self.attention.query
        task_sets = ceil_div(math.prod(self.tasks), self.split * self.turns)
        return batch, heads // self.packed_heads, self.queries.count, task_sets

    @property
    def chunks(self) -> int:
        return ceil_div(self.attention.key[2], round_up(self.longest, self.split * self.keys))

    @property
    def chunk(self) -> int:
        keys = self.longest if is_open(self.chunks) else ceil_div(self.attention.key[2], self.chunks)
        return round_up(keys, self.split * self.keys)

    @property
    def depth(self) -> int:
        """Terms of a score that one read of a key brings."""
        return largest_divisor(self.attention.query[3], BLOCK)

    @property
    def skips(self) -> bool:
        """Whether a work-group leaves out the chunks that a causal mask hides from all its queries."""
        return self.attention.causal is not None and self.chunks != 1 and self.packed_heads == 1

    def query_at(self, group_id: Expr, row: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, head and query of a tile's row."""
        image, head, tile, _ = unravel(group_id, self.grid)
        row = self.queries.at(tile, tirx.min(row, self.queries.size - 1))
        length = self.attention.query[2]
        return (
            (image, head, row)
            if self.packed_heads == 1
            else (image, head * self.packed_heads + row // length, row % length)
        )

    def key_at(self, group_id: Expr, chunk: Expr, key: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, key head and key. An index past the last key is clamped to it."""
        image, head, *_ = unravel(group_id, self.grid)
        group = self.attention.query[1] // self.attention.key[1] // self.packed_heads
        return image, head // group, tirx.min(chunk * self.chunk + key, self.attention.key[2] - 1)

    def task_at(self, group_id: Expr, turn: Expr, part: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The row in the tile, and the block of columns, of one of a task's sums."""
        task = (group_id % self.grid[3] * self.turns + turn) * self.split + part
        return task % self.tasks[1] * self.rows + row, task // self.tasks[1] * self.columns + column

    def column_at(self, block: Expr, lane: Expr) -> Expr:
        """A lane's column of the values. A partial last block overlaps the one before, to stay one block read."""
        return tirx.min(block * BLOCK, self.width.extent - self.width.size) + tirx.min(lane, self.width.size - 1)

    def stored_at(self, group_id: Expr, *task: Expr) -> list[Expr]:
        """A sum's index in the result. It is out of range, and so not stored, if an overlapping tile owns it."""
        (row, block), lane = self.task_at(group_id, *task[:-1]), task[-1]
        (image, head, query), column = self.query_at(group_id, row), self.column_at(block, lane)
        tile = unravel(group_id, self.grid)[2]
        own = [row < self.queries.size, self.queries.start(tile) + row >= tile * self.queries.size]
        own += [tile * self.queries.size + row < self.queries.extent] * is_open(self.queries.extent)
        own += [block < self.width.count] + [column >= block * BLOCK, lane < self.width.size] * bool(
            self.width.extent % BLOCK
        )
        return [tirx.Select(tirx.all(*own), image, self.attention.query[0]), query, head, column]


def masked(attention: Attention, inputs: Mapping[str, Operand], score: Expr, at: Sequence[Expr], *hides: Expr) -> Expr:
    """A scaled score after the soft cap and the masks. `at` is (batch, head, key, query); any of `hides` hides it."""

    def read(name: str) -> Expr:
        return inputs[name].read(*(i if size != 1 else 0 for i, size in zip(at, inputs[name].shape, strict=True)))

    if attention.softcap > 0:
        cap = tirx.const(attention.softcap, "float32")
        score = tirx.tanh(score / cap) * cap
    if attention.mask:
        seen, fill = read("mask"), _MINUS_INFINITY if attention.fill is None else _ZERO + attention.fill
        select = functools.partial(tirx.Select, true_value=score, false_value=fill)
        # TVM's simplifier visits a condition twice, and fails on the second binding of a `Let` in it.
        score = let(seen, select) if isinstance(seen, tirx.Let) else select(seen)
    score = score + read("bias") if attention.bias else score
    unseen = list(hides) + ([] if attention.causal is None else [at[2] > at[3] + attention.causal])
    return let(score, lambda known: tirx.Select(tirx.any(*unseen), _MINUS_INFINITY, known)) if unseen else score


def normalised(
    attention: Attention, inputs: Mapping[str, Operand], head: Expr, weighted: Expr, total: Expr, maximum: Expr
) -> Expr:
    """An element of the result, from its weighted sum of values, and its row's sum of exponentials and maximum."""
    denominator = total + tirx.exp(inputs["sink"].read(head) - maximum) if attention.sink else total
    result = weighted * (1 / denominator)
    if attention.keeps_zeros:
        result = tirx.Select(total > 0, result, _ZERO)
    elif attention.zeros_if_unseen:
        result = tirx.Select(total <= 0, _ZERO, result)  # False for NaN.
    return result.astype(attention.dtype)


def _softmax_terms(tiling: Tiling, inputs: Mapping[str, Operand]) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """For each chunk of keys: the exponentials, the row maxima, and each sub-group's row sums."""
    attention, grid, split = tiling.attention, math.prod(tiling.grid), tiling.split
    depth, per_part = attention.query[3], tiling.chunk // split
    tile, parts = ((grid, tiling.chunks, count, tiling.blocks, BLOCK) for count in (tiling.chunk, split))

    def query(group_id: Expr, k: Expr, block: Expr, lane: Expr) -> Expr:
        element = inputs["query"].read(*tiling.query_at(group_id, block * BLOCK + lane), k)
        return element.astype("float32") * tirx.const(attention.scale, "float32")

    def key(group_id: Expr, chunk: Expr, key: Expr, step: Expr, k: Expr) -> Expr:
        at = tirx.min(step * tiling.depth + k, depth - 1)
        return inputs["key"].read(*tiling.key_at(group_id, chunk, key), at).astype("float32")

    def product(group_id: Expr, chunk: Expr, key: Expr, block: Expr, lane: Expr) -> Expr:
        step, k = te.reduce_axis((0, depth // tiling.depth), "step"), te.reduce_axis((0, tiling.depth), "k")
        return te.sum(
            line(group_id, chunk, key, step, k) * queries(group_id, step * tiling.depth + k, block, lane), [step, k]
        )

    def score(group_id: Expr, chunk: Expr, key: Expr, block: Expr, lane: Expr) -> Expr:
        image, head, row = tiling.query_at(group_id, block * BLOCK + lane)
        at = image, head, tiling.key_at(group_id, chunk, key)[2], row
        past_end = chunk * tiling.chunk + key >= attention.key[2]
        return masked(attention, inputs, products(group_id, chunk, key, block, lane), at, past_end)

    def over_keys(name: str, join: Callable[..., Expr], start: Expr, source: te.Tensor) -> te.Tensor:
        def reduce(group_id: Expr, chunk: Expr, part: Expr, block: Expr, lane: Expr) -> Expr:
            key = te.reduce_axis((0, per_part), "key")
            return reduced(join, start, source(group_id, chunk, part * per_part + key, block, lane), [key])

        own = te.compute(parts, reduce, f"own_{name}")
        return te.compute(parts, lambda *index: own(*index), name)

    def exponential(group_id: Expr, chunk: Expr, key: Expr, block: Expr, lane: Expr) -> Expr:
        return tirx.exp(scores(group_id, chunk, key, block, lane) - row_maximum(group_id, chunk, block, lane))

    queries = te.compute((grid, depth, tiling.blocks, BLOCK), query, "queries")
    line = te.compute((*tile[:3], depth // tiling.depth, BLOCK), key, "line")
    products = te.compute(tile, product, "products")
    scores = te.compute(tile, score, "scores")
    part_maxima = over_keys("part_maxima", larger, LOWEST, scores)
    row_maximum = te.compute(
        (*tile[:2], *tile[3:]),
        lambda *i: tree(larger, [part_maxima(*i[:2], part, *i[2:]) for part in range(split)]),
        "row_maximum",
    )
    exponentials = te.compute(tile, exponential, "exponentials")
    return (
        exponentials,
        te.compute(row_maximum.shape, lambda *i: row_maximum(*i), "row_maxima"),
        over_keys("row_sums", operator.add, _ZERO, exponentials),
    )


def merge(old: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
    """The online softmax's step: joins two (weighted values, row sum, row maximum), rescaled to the larger maximum."""

    def rescaled(position: int) -> Expr:
        def with_factor(factor: Expr) -> Expr:
            a, b = old[position], new[position]
            return tirx.Select(old[2] < new[2], a * factor + b, b * factor + a)

        return let(tirx.exp(-tirx.abs(old[2] - new[2])), with_factor)

    return rescaled(0), rescaled(1), larger(old[2], new[2])


def attend(tiling: Tiling, inputs: Mapping[str, Operand], finish: Finish) -> te.Tensor:
    """The result by work-group, turn, sub-group, row, block of columns and lane; see `Tiling.stored_at`."""
    attention, (exponentials, row_maxima, row_sums) = tiling.attention, _softmax_terms(tiling, inputs)
    grid, threads = math.prod(tiling.grid), (tiling.turns, tiling.split)
    task = (*threads, tiling.rows, tiling.columns, BLOCK)
    keys = tiling.chunk if tiling.chunks != 1 else attention.key[2]

    def in_tile(group_id: Expr, turn: Expr, part: Expr, row: Expr) -> tuple[Expr, Expr]:
        row, _ = tiling.task_at(group_id, turn, part, row, 0)
        return row // BLOCK, row % BLOCK

    def value(group_id: Expr, chunk: Expr, turn: Expr, part: Expr, key: Expr, column: Expr, lane: Expr) -> Expr:
        column = tiling.column_at(tiling.task_at(group_id, turn, part, 0, column)[1], lane)
        return inputs["value"].read(*tiling.key_at(group_id, chunk, key), column).astype("float32")

    def product(group_id: Expr, chunk: Expr, turn: Expr, part: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        key = te.reduce_axis((0, keys), "key")
        exponential = exponentials(group_id, chunk, key, *in_tile(group_id, turn, part, row))
        return te.sum(exponential * values(group_id, chunk, turn, part, key, column, lane), key)

    def of_chunk(group_id: Expr, chunk: Expr, *index: Expr) -> tuple[Expr, Expr, Expr]:
        query = in_tile(group_id, *index[:3])
        total = tree(operator.add, [row_sums(group_id, chunk, part, *query) for part in range(tiling.split)])
        return weighted(group_id, chunk, *index), total, row_maxima(group_id, chunk, *query)

    def merged(group_id: Expr, *index: Expr) -> Expr:
        chunk = te.reduce_axis((0, tiling.chunks), "chunk")
        return te.comm_reducer(merge, lambda *_: (_ZERO, _ZERO, LOWEST))(of_chunk(group_id, chunk, *index), axis=chunk)

    def element(group_id: Expr, *index: Expr) -> Expr:
        own, total, maximum = [each(group_id, *index) for each in online] if online else of_chunk(group_id, 0, *index)
        row, block = tiling.task_at(group_id, *index[:-1])
        image, head, query = tiling.query_at(group_id, row)
        result = normalised(attention, inputs, head, own, total, maximum)
        return finish(result, (image, query, head, tiling.column_at(block, index[-1])))

    values = te.compute((grid, tiling.chunks, *threads, keys, tiling.columns, BLOCK), value, "values")
    weighted = te.compute((grid, tiling.chunks, *task), product, "weighted")
    online = te.compute((grid, *task), lambda *i: merged(*i), "online") if tiling.chunks != 1 else ()

    def visible_chunks(group_id: Expr) -> Expr:
        return (tiling.query_at(group_id, tiling.queries.size - 1)[2] + attention.causal) // tiling.chunk + 1

    attrs = chunks_needed(visible_chunks) if tiling.skips else None
    return te.compute((grid, *task), lambda *index: element(*index), OUTPUT, attrs=attrs)


SOFTMAX_FLOPS = 32
"""Cost of one score's mask, maximum and exponential, in operations at the device's top rate."""
OPEN_BLOCKS, OPEN_CHUNK = 2, 64
"""The largest tile and chunk for an open length. It may be short, and a partial tile costs as much as a full one."""
LEAST_SUMS = 8
"""Independent accumulators that it takes to hide a multiply-add's latency."""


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
    """Tasks that a sub-group does in turn. Further tasks go to other work-groups, which recompute the scores."""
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
        lines = (
            config.staged * workload.query[3] + tiling.chunk * (2 - _scores_in_registers(tiling)) + 2 * config.split + 1
        )
        lines = lines * config.blocks + (family.gpu and not family.sub_groups) * config.split * config.keys
        lines += _state_in_memory(tiling) * 3 * tiling.turns * config.split * config.rows * config.columns
        if lines * BLOCK * 4 > family.local_memory:
            return f"it needs {lines * BLOCK * 4} bytes of local memory, and {family.name} has {family.local_memory}"
        sums = config.rows * config.columns
        kept = 3 * sums * (tiling.chunks != 1 and not _state_in_memory(tiling))
        scoring = config.keys * (config.blocks + family.gpu) + config.blocks
        registers = kept + max(scoring, sums + config.columns) + (GPU_SPARE if family.gpu else 1)
        if registers > family.registers:
            return f"it needs {registers} registers a lane, and {family.name} has {family.registers}"
        return None

    def effort(self, workload: Attention, config: AttentionConfig) -> Effort:
        tiling = _tiling(workload, config)
        grid, keys = math.prod(tiling.grid), tiling.chunks * tiling.chunk

        def slowed(across: int, down: int) -> float:
            """A register tile's time over the ideal: too few accumulators stall, and small tiles load more often."""
            return max(1, LEAST_SUMS / (across * down)) + (across + down) / (4 * across * down)

        scoring = config.blocks * (2 * workload.query[3] * slowed(config.blocks, config.keys) + SOFTMAX_FLOPS)
        sums = tiling.turns * config.split * config.rows * config.columns
        merging = SOFTMAX_FLOPS * sums * tiling.chunks * (tiling.chunks != 1)
        flops = keys * (scoring + 2 * sums * slowed(config.rows, config.columns)) + merging
        return Effort(grid * BLOCK * flops, grid * config.split)

    def define(
        self, workload: Attention, config: AttentionConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return attend(_tiling(workload, config), dict(zip(workload.inputs, inputs, strict=True)), finish)

    def stored_at(self, workload: Attention, config: AttentionConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return _tiling(workload, config).stored_at(*index)

    def schedule(self, sch: s_tir.Schedule, workload: Attention, config: AttentionConfig, family: Family) -> None:
        tiling, nest = _tiling(workload, config), _Nest(sch, config.split)
        grid, *task = sch.get_loops(sch.get_sblock(OUTPUT))
        chunk, lane = grid, nest.task(*task)
        if (online := stage(sch, "online")) is not None:
            scope = "shared" if _state_in_memory(tiling) else "local"
            for position in (1, 2):
                sch.set_scope(online, position, scope)
            _, *task, chunk = compute_at(sch, online, grid, scope)
            sch.reorder(chunk, *task)
            lane = nest.task(*task)
            nest.reductions.append((online, chunk))
        nest.weigh(lane, family)
        nest.softmax(chunk, tiling)
        nest.score(chunk, tiling, family)
        nest.stage_queries(grid, config.staged)
        nest.finish(grid)
        if tiling.skips:
            bound(sch, chunk)


def _scores_in_registers(tiling: Tiling) -> bool:
    """Whether a sub-group has few enough scores to keep them in registers."""
    return tiling.chunk == tiling.split * tiling.keys


def _state_in_memory(tiling: Tiling) -> bool:
    """Whether the online softmax's state is in local memory. Registers hold that of one task only."""
    return tiling.chunks != 1 and tiling.turns > 1


class _Nest:
    """Schedules the stages from the last to the first. `finish` then binds threads and decomposes the reductions."""

    def __init__(self, sch: s_tir.Schedule, split: int) -> None:
        self.sch, self.split = sch, split
        self.parts: list[Loop] = []
        self.lanes: list[Loop] = []
        self.reductions: list[tuple[Block, Loop]] = []

    def _compute_at(self, name: str, loop: Loop, scope: str = "local") -> list[Loop]:
        return compute_at(self.sch, self.sch.get_sblock(name), loop, scope)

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
        """The second product: exponentials times values."""
        sch = self.sch
        *_, row, column, _, key = self._compute_at("weighted", lane)
        keys, key = sch.split(key, [None, largest_divisor(extent(sch, key), 4 if family.gpu else 2)])
        sch.reorder(keys, key, row, column)
        unroll(sch, key, row, column, self._compute_at("values", key)[-2])
        self.reductions.append((sch.get_sblock("weighted"), keys))

    def _reduce(self, name: str, chunk: Loop, in_registers: bool) -> None:
        sch = self.sch
        *_, part, block, lane = self._compute_at(name, chunk, "shared")
        lane = self._whole(lane)
        sch.reorder(lane, block)
        *_, own_block, _, key = self._compute_at(f"own_{name}", lane)
        sch.reorder(key, own_block)
        unroll(sch, block, own_block, *[key] * in_registers)
        self._threads(part, lane)
        self.reductions.append((sch.get_sblock(f"own_{name}"), key))

    def _by_keys(self, name: str, chunk: Loop, scope: str, keys: int) -> tuple[Loop, Loop]:
        """A stage with a value for each score. Returns its loop over tiles of keys, and its lanes."""
        *_, key, block, lane = self._compute_at(name, chunk, scope)
        part, tile, key = self.sch.split(key, [self.split, None, keys])
        self.sch.reorder(part, tile, lane, key, block)
        unroll(self.sch, key, block)
        self._threads(part, lane)
        return tile, lane

    def softmax(self, chunk: Loop, tiling: Tiling) -> None:
        """The row sums, the exponentials and the row maxima."""
        self._reduce("row_sums", chunk, in_registers=False)
        self._by_keys("exponentials", chunk, "shared", tiling.keys if _scores_in_registers(tiling) else 1)
        for name, scope in (("row_maxima", "shared"), ("row_maximum", "local")):
            if stage(self.sch, name) is not None:
                *_, block, lane = self._compute_at(name, chunk, scope)
                unroll(self.sch, block)
                lane = self._whole(lane)
                # Only the first sub-group stores.
                self._threads(*self.sch.split(lane, [self.split, BLOCK]) if name == "row_maxima" else (None, lane))
        self._reduce("part_maxima", chunk, _scores_in_registers(tiling))

    def score(self, chunk: Loop, tiling: Tiling, family: Family) -> None:
        """The first product: queries times keys."""
        sch = self.sch
        tile, _ = self._by_keys("scores", chunk, "local" if _scores_in_registers(tiling) else "shared", tiling.keys)
        *_, key, block, lane, step, k = self._compute_at("products", tile)
        outer, k = sch.split(k, [None, largest_divisor(tiling.depth, BLOCK if family.gpu else 4)])
        sch.reorder(lane, step, outer, k, key, block)
        unroll(sch, k, key, block)
        self._threads(None, lane)
        self.reductions.append((sch.get_sblock("products"), step))
        if not family.gpu:
            sch.compute_inline(sch.get_sblock("line"))
            return
        *_, key, _, position = self._compute_at("line", step, "warp")
        unroll(sch, key)
        self._threads(None, self._whole(position))

    def stage_queries(self, grid: Loop, staged: bool) -> None:
        """Copies the tile's queries to local memory, transposed, once for all chunks of keys."""
        if not staged:
            self.sch.compute_inline(self.sch.get_sblock("queries"))
            return
        _, k, block, lane = self._compute_at("queries", grid, "shared")
        part, k = self.sch.split(k, [self.split, None])
        self.sch.reorder(lane, k, block)
        self._threads(part, lane)

    def finish(self, grid: Loop) -> None:
        for part in self.parts:
            bind_parts(self.sch, part)
        for lane in self.lanes:
            bind_lanes(self.sch, lane)
        launch(self.sch, [grid])
        for block, loop in reversed(self.reductions):
            self.sch.decompose_reduction(block, loop)
