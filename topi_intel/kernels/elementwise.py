"""Any formula that gives each element independently: arithmetic, activations, and all that moves data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te

from ..shapes.sizes import is_open
from ..target import Family
from ..workloads import Elementwise
from .base import Config, Effort, Template
from .matching import template
from .operand import BLOCK, Operand, ceil_div, packed_shape
from .output import OUTPUT, Finish, packed_output, plain_output
from .steps import Loop, bind_lanes, launch, unroll


@dataclass(frozen=True)
class ElementwiseConfig(Config):
    template = "elementwise"
    repeat: int = 1
    """Blocks of 16 elements that a sub-group does in turn."""


def _row(workload: Elementwise) -> int:
    """Blocks along the innermost loop. A plain tensor is one long row."""
    return workload.data[3] if workload.packed else ceil_div(math.prod(workload.data), BLOCK)


def _spread(sch: s_tir.Schedule, loops: list[Loop], workload: Elementwise, config: ElementwiseConfig) -> None:
    """With open sizes, axes are fused only as far as that takes no division by one of them."""
    if not workload.packed:
        last = max(axis for axis, size in enumerate(workload.data) if is_open(size))
        first = last + (math.prod(workload.data[last + 1 :]) >= BLOCK)
        loops[first:] = sch.split(sch.fuse(*loops[first:]), [None, BLOCK])
    bind_lanes(sch, loops[-1])
    launch(sch, loops[:-1], config.repeat)


def _unpacks(sch: s_tir.Schedule, workload: Elementwise) -> bool:
    """Whether a large plain result takes its channels from blocks."""
    sources = (region.source.shape for region in sch.get(sch.get_sblock(OUTPUT)).reads)
    large = len(workload.data) > 2 and workload.data[1] > 1 and math.prod(workload.data[2:]) >= BLOCK * BLOCK
    return large and not workload.packed and any(len(shape) == 5 > len(workload.data) for shape in sources)


def _by_blocks(sch: s_tir.Schedule, loops: list[Loop], workload: Elementwise, config: ElementwiseConfig) -> None:
    """All channels of a block take their turn at the same pixels, while those are in the cache."""
    image, channel, *pixels = loops
    block, within = sch.split(channel, [None, min(BLOCK, workload.data[1])])
    piece, turn, lane = sch.split(sch.fuse(*pixels), [None, ceil_div(config.repeat, BLOCK), BLOCK])
    sch.reorder(piece, lane, within, turn)
    bind_lanes(sch, lane)
    launch(sch, [image, block, piece])


@template
class ElementwiseTemplate(Template[Elementwise, ElementwiseConfig]):
    """Lanes are the channels of a block, or 16 neighbours in a plain tensor."""

    config = ElementwiseConfig
    operators = (Elementwise,)
    takes_open_sizes = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(repeat=(1, 2, 4, 8) if family.gpu else (1, 16, 64, 256))

    def fit(self, workload: Elementwise, config: ElementwiseConfig) -> ElementwiseConfig:
        if workload.symbols:
            return config
        return ElementwiseConfig(ceil_div(_row(workload), ceil_div(_row(workload), config.repeat)))

    def reads_packed(self, workload: Elementwise) -> bool:
        return workload.packed

    def writes_packed(self, workload: Elementwise) -> bool:
        return workload.packed

    def effort(self, workload: Elementwise, config: ElementwiseConfig) -> Effort:
        rows = math.prod(packed_shape(workload.data)[:3]) if workload.packed else 1
        return Effort(workload.flops, rows * ceil_div(_row(workload), config.repeat))

    def define(
        self, workload: Elementwise, config: ElementwiseConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        (data,) = inputs
        if workload.packed:
            return packed_output(data.shape, lambda n, c, y, x, lane: data.clamped(n, c * BLOCK + lane, y, x), finish)
        return plain_output(data, finish)

    def schedule(self, sch: s_tir.Schedule, workload: Elementwise, config: ElementwiseConfig, family: Family) -> None:
        output = sch.get_sblock(OUTPUT)
        loops = list(sch.get_loops(output)) or [sch.add_unit_loop(output)]
        if workload.symbols:
            _spread(sch, loops, workload, config)
            return
        if not family.gpu and _unpacks(sch, workload):
            _by_blocks(sch, loops, workload, config)
            return
        if workload.packed:
            *rows, column, lane = loops
            piece, turn = sch.split(column, [None, config.repeat])
        else:
            rows = []
            piece, turn, lane = sch.split(sch.fuse(*loops), [None, config.repeat, BLOCK])
        sch.reorder(lane, turn)
        if config.repeat <= (8 if family.gpu else 1):
            unroll(sch, turn)
        bind_lanes(sch, lane)
        launch(sch, [*rows, piece])
