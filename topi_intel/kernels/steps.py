"""Scheduling steps that templates have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm import s_tir

from ..lowering.prefetch import STREAM
from ..lowering.spreading import SPREAD
from ..shapes.sizes import is_open
from ..shapes.symbolic import size_of

Loop = Any
Block = Any


def extent(sch: s_tir.Schedule, loop: Loop) -> int:
    """A loop's trip count."""
    return size_of(sch.get(loop).extent)


def stage(sch: s_tir.Schedule, name: str) -> Block | None:
    """The stage of that name, if the definition has one."""
    found = any(sch.get(block).name_hint == name for block in sch.get_child_blocks(sch.get_sblock("root")))
    return sch.get_sblock(name) if found else None


def stages_before(sch: s_tir.Schedule, last: str) -> dict[str, Block]:
    """The stages ahead of one, in order, by name."""
    blocks = {str(sch.get(block).name_hint): block for block in sch.get_child_blocks(sch.get_sblock("root"))}
    return dict(itertools.takewhile(lambda item: item[0] != last, blocks.items()))


def compute_at(sch: s_tir.Schedule, block: Block, loop: Loop, scope: str = "local") -> list[Loop]:
    """Compute a stage inside a loop, in registers or shared by the lanes. Returns its own loops, one for each axis."""
    count = len(sch.get(block).iter_vars)
    sch.set_scope(block, 0, scope)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    return list(sch.get_loops(block)[-count:])


def unroll(sch: s_tir.Schedule, *loops: Loop) -> None:
    """Unroll loops, so that the arrays they index stay in registers."""
    for loop in loops:
        sch.unroll(loop)


def launch(sch: s_tir.Schedule, loops: Sequence[Loop], repeat: int = 1) -> None:
    """Spread nested loops over work-groups, each of which does up to `repeat` iterations in turn."""
    extents = [extent(sch, loop) for loop in loops]
    if is_open(*extents) or (repeat > 1 and math.prod(extents) > 1):
        work_group, first = sch.split(loops[0], [1, None])
        for loop, count in zip((first, *loops[1:]), extents, strict=True):
            if count != 1:
                sch.annotate(loop, SPREAD, repeat)
    else:
        work_group = sch.fuse(*loops)
    sch.bind(work_group, "blockIdx.x")


def bind_lanes(sch: s_tir.Schedule, lane: Loop) -> None:
    """Give each lane of the sub-group one iteration."""
    sch.bind(lane, "threadIdx.x")


def bind_parts(sch: s_tir.Schedule, part: Loop, axis: str = "y") -> None:
    """Give each sub-group of the work-group one iteration."""
    if extent(sch, part) > 1:
        sch.bind(part, f"threadIdx.{axis}")


def software_pipeline(sch: s_tir.Schedule, loop: Loop, reads: int) -> None:
    """The first `reads` stages in a loop run an iteration ahead, after the one stage that uses them.

    So they need no second set of registers. Intel's compiler would move a read down to its use, but not across the
    loop's back edge.
    """
    if extent(sch, loop) > 1:
        sch.annotate(loop, "software_pipeline_stage", [0] * reads + [1])
        sch.annotate(loop, "software_pipeline_order", [*range(1, reads + 1), 0])


def prefetch(sch: s_tir.Schedule, name: str, ahead: int, stream: int = 0) -> None:
    """A stage that copies global memory prefetches what it will copy `ahead` iterations later.

    `stream` is the number of its copies, if they follow each other in memory. The first ones are then prefetched too.
    """
    sch.annotate(sch.get_loops(sch.get_sblock(name))[-2], STREAM, [ahead, stream])
