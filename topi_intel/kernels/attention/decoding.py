"""Attention for a few queries, as when a model generates text (flash decoding).

Its time is that of reading the cache. So a lane is a column of a key or value, which are read where they lie, once for
all the query heads that share them. Each sub-group keeps an online softmax over a part of the keys, and a second
launch joins the parts.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te, tirx

from ...lowering.intrinsics import from_lane
from ...shapes.sizes import below, capped
from ...shapes.symbolic import expression
from ...target import Family
from ...workloads import Attention
from ..arithmetic import larger
from ..base import Config, Effort, Template
from ..gemm.simd import GPU_SPARE
from ..gemm.tiling import largest_divisor
from ..imperative import Array, Routine, extern
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div, ravel, unravel
from ..output import OUTPUT, Finish
from ..steps import bind_lanes, compute_at, launch, unroll
from .simd import LOWEST, masked, merge, normalised

_ZERO = tirx.const(0, "float32")
MOST_QUERIES = 8
"""Each query reads the keys anew, so more are left to the templates that tile them."""
ACROSS_LANES_FLOPS = 20
"""Cost of adding up a score's lanes and of broadcasting its probability, in operations of one lane."""
START_FLOPS = 4000
"""Likewise, of a sub-group's start, and of storing and joining its partial result."""
LAUNCH_BYTES = 2**14
"""Cost of the second launch, in bytes from memory."""


@dataclass(frozen=True)
class DecodingConfig(Config):
    template = "attention_decoding"
    heads: int = 1
    """Query heads that a sub-group serves with each read of a key."""
    parts: int = 1
    """Sub-groups among which the keys are split."""
    unroll: int = 1
    """Keys whose reads are in flight together."""


def _blocks(attention: Attention) -> tuple[int, int]:
    """Blocks of 16 columns in a key, and in a value."""
    return ceil_div(attention.query[3], BLOCK), ceil_div(attention.value[3], BLOCK)


def _grid(attention: Attention, config: DecodingConfig) -> Shape:
    """By batch, part, set of heads and query. Neighbours read neighbouring memory."""
    batch, heads, queries, _ = attention.query
    return batch, config.parts, heads // config.heads, queries


def _across_lanes(operation: str, value: Expr) -> Expr:
    return tirx.call_extern("float32", f"sub_group_reduce_{operation}", value)


def _partial_results(attention: Attention, config: DecodingConfig, inputs: Mapping[str, Operand]) -> te.Tensor:
    """By batch, head, query and part: the weighted values, then a block with the row's sum and its maximum."""
    (depth, width), grid, count = _blocks(attention), _grid(attention, config), config.heads
    shape, keys = (*attention.query[:3], config.parts, width + 1, BLOCK), attention.key[2]
    turns = ceil_div(keys, BLOCK * config.parts)

    def write(code: Routine, result: Array) -> None:
        def read(name: str, *at: Expr) -> Expr:
            return inputs[name].guarded(*at[:3], at[3] * BLOCK + lane, fill=0, inside=range(3)).astype("float32")

        def over_keys(chunk: Expr, name: str, blocks: int, use: Any) -> None:
            """Calls `use(key in the chunk, row)` for each key's row of an input. Past the end, the last one repeats."""
            rows = code.array(config.unroll * blocks, "float32", f"{name}_rows")
            with code.loop(BLOCK // config.unroll, "run") as run:
                with code.unrolled(config.unroll, "key") as key, code.unrolled(blocks, "block") as block:
                    at = tirx.min(chunk * BLOCK + run * config.unroll + key, expression(keys - 1))
                    rows[key * blocks + block] = read(name, image, shared, at, block)
                with code.unrolled(config.unroll, "key") as key:
                    use(run * config.unroll + key, lambda block: rows[key * blocks + block])

        def score(key: Expr, row: Any) -> None:
            with code.unrolled(count, "head") as head:
                terms = [queries[head * depth + block] * row(block) for block in range(depth)]
                total = code.let(_across_lanes("add", sum(terms[1:], terms[0])), "score")
                scores[head] = tirx.Select(lane == key, total, scores[head])

        def softmax(chunk: Expr, head: Expr) -> None:
            key = chunk * BLOCK + lane
            at = image, first + head, tirx.min(key, expression(keys - 1)), query
            scores[head] = masked(attention, inputs, scores[head], at, key >= keys)
            maximum = code.let(_across_lanes("max", larger(maxima[head], scores[head])), "maximum")
            factor = code.let(tirx.exp(maxima[head] - maximum), "factor")
            maxima[head], scores[head] = maximum, tirx.exp(scores[head] - maximum)
            totals[head] = totals[head] * factor + scores[head]
            with code.unrolled(width, "block") as block:
                sums[head * width + block] *= factor

        def weigh(key: Expr, row: Any) -> None:
            with code.unrolled(count, "head") as head:
                probability = code.let(from_lane(scores[head], key, uniform=True), "probability")
                with code.unrolled(width, "block") as block:
                    sums[head * width + block] += probability * row(block)

        with code.sub_groups(math.prod(grid)) as (group, _, lane):
            image, part, first, query = unravel(group, grid)
            first *= count
            shared = first // (attention.query[1] // attention.key[1])
            queries, sums = (
                code.array(count * n, "float32", name) for n, name in ((depth, "queries"), (width, "sums"))
            )
            scores, totals, maxima = (code.array(count, "float32", name) for name in ("scores", "totals", "maxima"))
            with code.unrolled(count, "head") as head:
                scores[head], totals[head], maxima[head] = 0, 0, LOWEST
                with code.unrolled(depth, "block") as block:
                    queries[head * depth + block] = read("query", image, first + head, query, block) * attention.scale
                with code.unrolled(width, "block") as block:
                    sums[head * width + block] = 0
            left = expression(ceil_div(keys, BLOCK)) - part * turns
            with code.loop(tirx.max(tirx.min(expression(turns), left), 0), "turn") as turn:
                over_keys(part * turns + turn, "key", depth, score)
                with code.unrolled(count, "head") as head:
                    softmax(part * turns + turn, head)
                over_keys(part * turns + turn, "value", width, weigh)
            with code.unrolled(count, "head") as head:
                start = ravel((image, first + head, query, part, 0, lane), shape)
                with code.unrolled(width, "block") as block:
                    result[start + block * BLOCK] = sums[head * width + block]
                total = code.let(_across_lanes("add", totals[head]), "total")
                result[start + width * BLOCK] = tirx.Select(lane == 0, total, maxima[head])

    return extern(write, shape, "float32", "partial")


@template
class DecodingTemplate(Template[Attention, DecodingConfig]):
    """One launch for the parts of the keys, and one that joins them."""

    config = DecodingConfig
    operators = (Attention,)
    takes_open_sizes = True

    def stages(self, config: DecodingConfig) -> tuple[str, ...]:
        return "product", "join"

    def declines_family(self, family: Family) -> str | None:
        return super().declines_family(family) if family.sub_groups else f"{family.name} has no sub-groups"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(heads=(1, 2, 4, 8), parts=(4, 16, 64) if family.gpu else (1, 2, 8), unroll=(1, 2, 4))

    def defaults(self, family: Family) -> Mapping[DecodingConfig, float]:
        # A GPU's parts must fill it for a long cache too, whatever length the choice is made for.
        parts, unrolls = ((64,), (4, 2)) if family.gpu else ((1, 2, 8), (1,))
        configs = (self.config(heads, n, unroll) for heads in (8, 4, 3, 2, 1) for n in parts for unroll in unrolls)
        return dict.fromkeys(configs, 0.9 if family.gpu else 0.5)

    def entries(self, workload: Attention, family: Family) -> Sequence[tuple[DecodingConfig, float]]:
        return super().entries(workload, family) if below(workload.query[2], MOST_QUERIES + 1) else []

    def fit(self, workload: Attention, config: DecodingConfig) -> DecodingConfig:
        return dataclasses.replace(
            config,
            heads=largest_divisor(workload.query[1] // workload.key[1], config.heads),
            parts=capped(config.parts, ceil_div(workload.key[2], BLOCK)),
            unroll=largest_divisor(BLOCK, config.unroll),
        )

    def misfit(self, workload: Attention, config: DecodingConfig, family: Family) -> str | None:
        # A processor has more time for its own cache than for memory, so what overflows its registers costs little.
        depth, width = _blocks(workload)
        registers = config.heads * (depth + width + 3) + config.unroll * max(depth, width) + GPU_SPARE
        if family.gpu and registers > family.registers:
            return f"it needs {registers} registers a lane, and {family.name} has {family.registers}"
        return None

    def promising(self, workload: Attention, config: DecodingConfig, family: Family) -> bool:
        return below(workload.query[2], MOST_QUERIES + 1)

    def effort(self, workload: Attention, config: DecodingConfig) -> Effort:
        threads, blocks = math.prod(_grid(workload, config)), sum(_blocks(workload))
        keys = ceil_div(workload.key[2], BLOCK * config.parts) * BLOCK
        per_key = config.heads * (2 * blocks + ACROSS_LANES_FLOPS) + 4 * blocks
        return Effort(threads * (BLOCK * keys * per_key + START_FLOPS), threads, LAUNCH_BYTES)

    def define(
        self, workload: Attention, config: DecodingConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        named, (_, width) = dict(zip(workload.inputs, inputs, strict=True)), _blocks(workload)
        partial, (batch, queries, heads, _) = _partial_results(workload, config, named), workload.output

        def joined(image: Expr, query: Expr, head: Expr, block: Expr, lane: Expr) -> Expr:
            part = te.reduce_axis((0, config.parts), "part")
            own = (partial(image, head, query, part, *at) for at in ((block, lane), (width, 0), (width, 1)))
            return te.comm_reducer(merge, lambda *_: (_ZERO, _ZERO, LOWEST))(tuple(own), axis=part)

        def element(*at: Expr) -> Expr:
            own = (each(*at[:3], at[3] // BLOCK, at[3] % BLOCK) for each in online)
            return finish(normalised(workload, named, at[2], *own), at)

        online = te.compute((batch, queries, heads, width, BLOCK), joined, "online")
        return te.compute(workload.output, element, OUTPUT)

    def schedule(self, sch: s_tir.Schedule, workload: Attention, config: DecodingConfig, family: Family) -> None:
        *rows, column = sch.get_loops(sch.get_sblock(OUTPUT))
        block, lane = sch.split(column, [None, BLOCK])
        online = sch.get_sblock("online")
        for position in (1, 2):
            sch.set_scope(online, position, "local")
        parts, part = sch.split(compute_at(sch, online, lane)[-1], [None, largest_divisor(config.parts, BLOCK)])
        unroll(sch, part)
        bind_lanes(sch, lane)
        launch(sch, [*rows, block], 1 if family.gpu else 64)
        sch.decompose_reduction(online, parts)
