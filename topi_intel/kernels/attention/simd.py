"""Attention in float32, with a running softmax: only the scores of one tile of queries and one chunk of keys exist.

For the scores a lane is a query, so that the softmax needs nothing from another lane. Their powers go through local
memory, and for the second product a lane is a column of the values. So keys, values and result are never transposed.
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
from ..arithmetic import folded, larger, tree
from ..base import Config, Effort, Template
from ..gemm.simd import GPU_SPARE
from ..gemm.tiling import Span, largest_divisor
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div, let, round_up, unravel
from ..output import OUTPUT, Finish
from ..steps import Block, Loop, bind_lanes, bind_parts, compute_at, extent, launch, stage, unroll

LEAST = tirx.const(float(np.finfo(np.float32).min), "float32")
"""Where a maximum starts. From minus infinity, a chunk whose keys are all masked would give NaN."""
_NEVER = tirx.const(-math.inf, "float32")
_ZERO = tirx.const(0, "float32")


@dataclass(frozen=True)
class Tiling:
    """A work-group's *place* is a head, a tile of its queries, and a *gang* of the second product's tasks."""

    attention: Attention
    blocks: int
    """Of 16 queries."""
    keys: int
    rows: int
    columns: int
    """Blocks of 16. A task is `rows` by `columns`."""
    split: int
    longest: int
    """The most keys in a chunk."""
    most_turns: int

    @property
    def together(self) -> int:
        """Heads whose queries share a tile: those with the same keys, where each has too few to fill the lanes."""
        return self.attention.query[1] // self.attention.key[1] if below(self.attention.query[2], BLOCK) else 1

    @property
    def queries(self) -> Span:
        count = self.together * self.attention.query[2]
        return Span(count, capped(self.blocks * BLOCK, count))

    @property
    def width(self) -> Span:
        return Span(self.attention.value[3], min(self.attention.value[3], BLOCK))

    @property
    def tasks(self) -> Shape:
        return ceil_div(self.width.count, self.columns), ceil_div(self.queries.size, self.rows)

    @property
    def turns(self) -> int:
        """Tasks of one sub-group. A gang takes at least a block's rows, since lanes compute all of their scores."""
        least = ceil_div(min(BLOCK, self.queries.size), self.rows * self.split)
        return min(max(self.most_turns, least), ceil_div(math.prod(self.tasks), self.split))

    @property
    def places(self) -> Shape:
        batch, heads, *_ = self.attention.query
        gangs = ceil_div(math.prod(self.tasks), self.split * self.turns)
        return batch, heads // self.together, self.queries.count, gangs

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

    def query_at(self, place: Expr, row: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, head and query of a tile's row."""
        image, head, tile, _ = unravel(place, self.places)
        row = self.queries.at(tile, tirx.min(row, self.queries.size - 1))
        length = self.attention.query[2]
        return (image, head, row) if self.together == 1 else (image, head * self.together + row // length, row % length)

    def key_at(self, place: Expr, chunk: Expr, key: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, head and key, which past the last is that one again."""
        image, head, *_ = unravel(place, self.places)
        group = self.attention.query[1] // self.attention.key[1] // self.together
        return image, head // group, tirx.min(chunk * self.chunk + key, self.attention.key[2] - 1)

    def task_at(self, place: Expr, turn: Expr, part: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The row in the tile, and the block of columns, of one of a task's sums."""
        task = (place % self.places[3] * self.turns + turn) * self.split + part
        return task % self.tasks[1] * self.rows + row, task // self.tasks[1] * self.columns + column

    def column_at(self, block: Expr, lane: Expr) -> Expr:
        """The last block starts early, and so stays one read."""
        return tirx.min(block * BLOCK, self.width.extent - self.width.size) + tirx.min(lane, self.width.size - 1)

    def stored_at(self, place: Expr, *task: Expr) -> list[Expr]:
        """A sum's place in the result; past its end for one that a neighbour has too."""
        (row, block), lane = self.task_at(place, *task[:-1]), task[-1]
        (image, head, query), column = self.query_at(place, row), self.column_at(block, lane)
        tile = unravel(place, self.places)[2]
        own = [row < self.queries.size, self.queries.start(tile) + row >= tile * self.queries.size]
        own += [tile * self.queries.size + row < self.queries.extent] * is_open(self.queries.extent)
        own += [block < self.width.count] + [column >= block * BLOCK, lane < self.width.size] * bool(
            self.width.extent % BLOCK
        )
        return [tirx.Select(tirx.all(*own), image, self.attention.query[0]), query, head, column]


def masked(attention: Attention, inputs: Mapping[str, Operand], score: Expr, at: Sequence[Expr], *beyond: Expr) -> Expr:
    """`at` is the batch, head, key and query. `beyond` are further conditions for a key to be unseen."""

    def read(name: str) -> Expr:
        return inputs[name].read(*(i if size != 1 else 0 for i, size in zip(at, inputs[name].shape, strict=True)))

    if attention.softcap > 0:
        cap = tirx.const(attention.softcap, "float32")
        score = tirx.tanh(score / cap) * cap
    if attention.mask:
        seen, fill = read("mask"), _NEVER if attention.fill is None else _ZERO + attention.fill
        select = functools.partial(tirx.Select, true_value=score, false_value=fill)
        # TVM's simplifier visits a condition twice, and fails on the second binding of a `Let` in it.
        score = let(seen, select) if isinstance(seen, tirx.Let) else select(seen)
    score = score + read("bias") if attention.bias else score
    unseen = list(beyond) + ([] if attention.causal is None else [at[2] > at[3] + attention.causal])
    return let(score, lambda known: tirx.Select(tirx.any(*unseen), _NEVER, known)) if unseen else score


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


def _powers(tiling: Tiling, inputs: Mapping[str, Operand]) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """For each chunk: the powers of its scores, and each sub-group's greatest score and sum of powers."""
    attention, places, split = tiling.attention, math.prod(tiling.places), tiling.split
    depth, share = attention.query[3], tiling.chunk // split
    tile, parts = ((places, tiling.chunks, count, tiling.blocks, BLOCK) for count in (tiling.chunk, split))

    def query(place: Expr, k: Expr, block: Expr, lane: Expr) -> Expr:
        element = inputs["query"].read(*tiling.query_at(place, block * BLOCK + lane), k)
        return element.astype("float32") * tirx.const(attention.scale, "float32")

    def key(place: Expr, chunk: Expr, key: Expr, step: Expr, k: Expr) -> Expr:
        at = tirx.min(step * tiling.depth + k, depth - 1)
        return inputs["key"].read(*tiling.key_at(place, chunk, key), at).astype("float32")

    def product(place: Expr, chunk: Expr, key: Expr, block: Expr, lane: Expr) -> Expr:
        step, k = te.reduce_axis((0, depth // tiling.depth), "step"), te.reduce_axis((0, tiling.depth), "k")
        return te.sum(
            line(place, chunk, key, step, k) * queries(place, step * tiling.depth + k, block, lane), [step, k]
        )

    def score(place: Expr, chunk: Expr, key: Expr, block: Expr, lane: Expr) -> Expr:
        image, head, row = tiling.query_at(place, block * BLOCK + lane)
        at = image, head, tiling.key_at(place, chunk, key)[2], row
        beyond = chunk * tiling.chunk + key >= attention.key[2]
        return masked(attention, inputs, products(place, chunk, key, block, lane), at, beyond)

    def over_keys(name: str, join: Callable[..., Expr], start: Expr, source: te.Tensor) -> te.Tensor:
        def fold(place: Expr, chunk: Expr, part: Expr, block: Expr, lane: Expr) -> Expr:
            key = te.reduce_axis((0, share), "key")
            return folded(join, start, source(place, chunk, part * share + key, block, lane), [key])

        own = te.compute(parts, fold, f"own_{name}")
        return te.compute(parts, lambda *index: own(*index), name)

    def power(place: Expr, chunk: Expr, key: Expr, block: Expr, lane: Expr) -> Expr:
        return tirx.exp(scores(place, chunk, key, block, lane) - peak(place, chunk, block, lane))

    queries = te.compute((places, depth, tiling.blocks, BLOCK), query, "queries")
    line = te.compute((*tile[:3], depth // tiling.depth, BLOCK), key, "line")
    products = te.compute(tile, product, "products")
    scores = te.compute(tile, score, "scores")
    peaks = over_keys("peaks", larger, LEAST, scores)
    peak = te.compute(
        (*tile[:2], *tile[3:]), lambda *i: tree(larger, [peaks(*i[:2], part, *i[2:]) for part in range(split)]), "peak"
    )
    powers = te.compute(tile, power, "powers")
    return powers, te.compute(peak.shape, lambda *i: peak(*i), "tops"), over_keys("totals", operator.add, _ZERO, powers)


def _merge(old: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
    """Two chunks' weighted values, sums of powers and greatest scores, as one."""

    def rescaled(position: int) -> Expr:
        def with_factor(factor: Expr) -> Expr:
            a, b = old[position], new[position]
            return tirx.Select(old[2] < new[2], a * factor + b, b * factor + a)

        return let(tirx.exp(-tirx.abs(old[2] - new[2])), with_factor)

    return rescaled(0), rescaled(1), larger(old[2], new[2])


def attend(tiling: Tiling, inputs: Mapping[str, Operand], finish: Finish) -> te.Tensor:
    """The result by place, turn, part, row, block of columns and lane; see `Tiling.stored_at`."""
    attention, (powers, tops, totals) = tiling.attention, _powers(tiling, inputs)
    places, threads = math.prod(tiling.places), (tiling.turns, tiling.split)
    task = (*threads, tiling.rows, tiling.columns, BLOCK)
    keys = tiling.chunk if tiling.chunks != 1 else attention.key[2]

    def in_tile(place: Expr, turn: Expr, part: Expr, row: Expr) -> tuple[Expr, Expr]:
        row, _ = tiling.task_at(place, turn, part, row, 0)
        return row // BLOCK, row % BLOCK

    def value(place: Expr, chunk: Expr, turn: Expr, part: Expr, key: Expr, column: Expr, lane: Expr) -> Expr:
        column = tiling.column_at(tiling.task_at(place, turn, part, 0, column)[1], lane)
        return inputs["value"].read(*tiling.key_at(place, chunk, key), column).astype("float32")

    def product(place: Expr, chunk: Expr, turn: Expr, part: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        key = te.reduce_axis((0, keys), "key")
        power = powers(place, chunk, key, *in_tile(place, turn, part, row))
        return te.sum(power * values(place, chunk, turn, part, key, column, lane), key)

    def of_chunk(place: Expr, chunk: Expr, *index: Expr) -> tuple[Expr, Expr, Expr]:
        query = in_tile(place, *index[:3])
        total = tree(operator.add, [totals(place, chunk, part, *query) for part in range(tiling.split)])
        return weighted(place, chunk, *index), total, tops(place, chunk, *query)

    def merged(place: Expr, *index: Expr) -> Expr:
        chunk = te.reduce_axis((0, tiling.chunks), "chunk")
        return te.comm_reducer(_merge, lambda *_: (_ZERO, _ZERO, LEAST))(of_chunk(place, chunk, *index), axis=chunk)

    def element(place: Expr, *index: Expr) -> Expr:
        own, total, maximum = [each(place, *index) for each in running] if running else of_chunk(place, 0, *index)
        row, block = tiling.task_at(place, *index[:-1])
        image, head, query = tiling.query_at(place, row)
        result = normalised(attention, inputs, head, own, total, maximum)
        return finish(result, (image, query, head, tiling.column_at(block, index[-1])))

    values = te.compute((places, tiling.chunks, *threads, keys, tiling.columns, BLOCK), value, "values")
    weighted = te.compute((places, tiling.chunks, *task), product, "weighted")
    running = te.compute((places, *task), lambda *i: merged(*i), "running") if tiling.chunks != 1 else ()
    return te.compute((places, *task), lambda *index: element(*index), OUTPUT)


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
            _, *task, chunk = compute_at(sch, running, places, scope)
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
