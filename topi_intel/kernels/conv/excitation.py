"""The excitation of a squeeze-and-excitation in one launch. A work-group takes one image through all of its layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...dtypes import DTYPES
from ...shapes.sizes import is_open
from ...shapes.symbolic import expression
from ...target import Family
from ...workloads import Excitation
from ..arithmetic import quotient, tree
from ..base import Config, Effort, ThreadCost
from ..composite import Chain, Fused
from ..gemm.register_tile import pack_terms
from ..gemm.xmx_cost import MEMORY_CLOCKS, START_CLOCKS
from ..imperative import Routine
from ..matching import template
from ..operand import BLOCK, Expr, Weights, ceil_div, round_up, unravel

_CHAINS = 4
"""Partial sums, so that an addition need not wait for the one before."""
_TERM_FLOPS = 9
"""Cost of one term for a lane of a CPU, which has a load or two, in operations at the peak."""
_TERM_CLOCKS, _PIXEL_CLOCKS = 4, 40
"""On a GPU: a term's instructions; and a pixel of the pool with its wait, as few of those are read together."""


@dataclass(frozen=True)
class ExcitationConfig(Config):
    template = "excitation"
    split: int = 1
    """Sub-groups in the work-group."""
    unroll: int = BLOCK
    """Terms of a sum whose reads are in flight together."""


def _added(code: Routine, count: Expr, unroll: int, read: Callable[[Expr], Expr], factor: Callable[..., Expr]) -> Expr:
    """The sum of `factor(n, read(n))` over `count` runs of `unroll` terms."""
    sums, values = code.array(_CHAINS, "float32", "sums"), code.array(unroll, "float32", "values")
    with code.unrolled(_CHAINS, "chain") as chain:
        sums[chain] = 0
    with code.loop(count, "run") as run:
        with code.unrolled(unroll, "term") as term:
            values[term] = read(run * unroll + term)
        with code.unrolled(unroll, "term") as term:
            sums[term % _CHAINS] += factor(run * unroll + term, values[term])
    return tree(tirx.Add, [sums[chain] for chain in range(_CHAINS)])


def _depths(workload: Excitation, config: ExcitationConfig) -> tuple[int, int]:
    """The terms of the squeeze that each sub-group takes, and those of the excitation; both in whole runs."""
    return round_up(ceil_div(workload.data[1], config.split), config.unroll), round_up(workload.hidden, config.unroll)


@template
class ExcitationTemplate(Fused[Excitation, ExcitationConfig]):
    """The sub-groups share out the pool by channels, the squeeze by its terms, and the excitation by its outputs."""

    config = ExcitationConfig
    operators = (Excitation,)

    def declines(self, workload: Excitation) -> str | None:
        return "it does not take bfloat16" if workload.dtype == "bfloat16" else None

    def reads_packed(self, workload: Excitation) -> bool:
        return len(workload.data) == 4

    writes_packed = reads_packed

    def candidates(self, workload: Excitation, family: Family) -> Sequence[ExcitationConfig]:
        splits, unrolls = ((4, 8, 16), (16, 32)) if family.gpu else ((1,), (4,))
        return [ExcitationConfig(split, unroll) for split in splits for unroll in unrolls]

    def fit(self, workload: Excitation, config: ExcitationConfig) -> ExcitationConfig:
        return dataclasses.replace(config, split=min(config.split, ceil_div(workload.data[1], BLOCK)))

    def _arrays(self, workload: Excitation, config: ExcitationConfig) -> dict[str, int]:
        share, depth = _depths(workload, config)
        return {
            "pooled": round_up(share * config.split, BLOCK),
            "partial": round_up(depth, BLOCK) * config.split,
            "hidden": round_up(depth, BLOCK),
        }

    def misfit(self, workload: Excitation, config: ExcitationConfig, family: Family) -> str | None:
        if config.split * BLOCK > family.work_group:
            return f"split={config.split} needs a work-group of more than {family.work_group}"
        return self.declines_resources(
            family, 4 * sum(self._arrays(workload, config).values()), config.unroll + _CHAINS
        )

    def effort(self, workload: Excitation, config: ExcitationConfig) -> Effort:
        (share, depth), size = _depths(workload, config), DTYPES[workload.dtype].size
        pooled, excited = (ceil_div(count, BLOCK * config.split) for count in (workload.data[1], workload.outputs))
        pixels = math.prod(workload.data[2:])
        terms = pooled * pixels + share * ceil_div(workload.hidden, BLOCK) + excited * depth
        threads, busy = workload.data[0] * config.split, terms * _TERM_CLOCKS
        clocks = 2 * START_CLOCKS + busy + _PIXEL_CLOCKS * pooled * pixels
        clocks += (terms - pooled * pixels) // config.unroll * MEMORY_CLOCKS // 2
        thread = ThreadCost(config.split, clocks, busy, terms * BLOCK * size, terms * BLOCK * size)
        weights = size * workload.hidden * (workload.data[1] + workload.outputs)
        return Effort(_TERM_FLOPS * BLOCK * terms * threads, threads, weights, config.unroll + _CHAINS, thread=thread)

    def pack(self, workload: Excitation, config: ExcitationConfig, slot: str, weight: Weights) -> Weights:
        share, depth = _depths(workload, config)
        return pack_terms(weight, 1, share * config.split if slot == "squeeze" else depth)

    def write(self, code: Routine, chain: Chain, workload: Excitation, config: ExcitationConfig) -> None:
        (share, depth), sizes, unroll = _depths(workload, config), self._arrays(workload, config), config.unroll
        data, squeeze, excite = chain.inputs.values()
        pixel, area = (0, 0) if len(workload.data) == 4 else (), math.prod(workload.data[2:])

        def mean(channel: Expr) -> Expr:
            if workload.part("pool") is None:
                return data.guarded(image, channel, *pixel, fill=0)

            def read(at: Expr) -> Expr:
                return data.clamped(image, channel, *unravel(at, workload.data[2:]), inside=(0, 2, 3))

            runs = expression(area // unroll)
            total = code.variable(_added(code, runs, unroll, read, lambda _, value: value), "total")
            with (code.loop if is_open(area) else code.unrolled)(expression(area % unroll), "rest") as rest:
                total.value += read(runs * unroll + rest).astype("float32")
            return chain.activated("pool", quotient(total.value, expression(area)), (image, channel, *pixel))

        with code.sub_groups(workload.data[0], config.split) as (image, member, lane):
            pooled, partial, hidden = (code.array(size, "float32", name, "shared") for name, size in sizes.items())
            with code.shared_out(sizes["pooled"] // BLOCK, member, config.split, "block") as block:
                pooled[block * BLOCK + lane] = mean(block * BLOCK + lane)
            code.barrier()
            with code.loop(squeeze.shape[0], "block") as block:
                partial[(block * config.split + member) * BLOCK + lane] = _added(
                    code,
                    share // unroll,
                    unroll,
                    lambda at: squeeze.read(block, member * share + at, 0, lane),
                    lambda at, weight: weight * pooled[member * share + at],
                )
            code.barrier()
            with code.shared_out(sizes["hidden"] // BLOCK, member, config.split, "block") as block:
                first, channel = tirx.min(block, squeeze.shape[0] - 1) * config.split, block * BLOCK + lane
                total = tree(tirx.Add, [partial[(first + part) * BLOCK + lane] for part in range(config.split)])
                hidden[channel] = chain.activated("squeeze", total, (image, channel, *pixel))
            code.barrier()
            with code.shared_out(excite.shape[0], member, config.split, "block") as block:
                total = _added(
                    code,
                    depth // unroll,
                    unroll,
                    lambda at: excite.read(block, at, 0, lane),
                    lambda at, x: x * hidden[at],
                )
                chain.store(total, image, block, lane, *pixel)
