"""Attention in float32, with a running softmax: only the scores of one tile of queries and one chunk of keys exist.

For the scores a lane is a query, so that the softmax needs nothing from another lane. Their powers go through local
memory, and for the second product a lane is a column of the values. So keys, values and result are never transposed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from ..sizes import below, capped, is_open
from ..workloads import Attention
from .folds import folded, larger, tree
from .layout import OUTPUT, Finish
from .operand import BLOCK, Expr, Operand, Shape, ceil_div, let, round_up, unravel
from .product import Span, largest_divisor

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

    if attention.mask:
        score = tirx.Select(read("mask"), score, _NEVER if attention.fill is None else _ZERO + attention.fill)
    score = score + read("bias") if attention.bias else score
    unseen = list(beyond) + ([] if attention.causal is None else [at[2] > at[3] + attention.causal])
    return let(score, lambda known: tirx.Select(tirx.any(*unseen), _NEVER, known)) if unseen else score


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
        own, total, _ = [each(place, *index) for each in running] if running else of_chunk(place, 0, *index)
        result = own * (1 / total)
        result = tirx.Select(total > 0, result, _ZERO) if attention.keeps_zeros else result
        row, block = tiling.task_at(place, *index[:-1])
        image, head, query = tiling.query_at(place, row)
        return finish(result.astype(attention.dtype), (image, query, head, tiling.column_at(block, index[-1])))

    values = te.compute((places, tiling.chunks, *threads, keys, tiling.columns, BLOCK), value, "values")
    weighted = te.compute((places, tiling.chunks, *task), product, "weighted")
    running = te.compute((places, *task), lambda *i: merged(*i), "running") if tiling.chunks != 1 else ()
    return te.compute((places, *task), lambda *index: element(*index), OUTPUT)
