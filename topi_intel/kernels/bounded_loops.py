"""Loops that a work-group may leave early, as attention's over the keys that a causal mask hides.

A reduction in TE has one extent for all its results. So a definition only notes how many chunks each work-group needs,
its schedule marks the loops over chunks, and their extents are lowered once the function is scheduled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import s_tir, sym, tirx

from ..ir import collect
from .operand import Expr

_NEEDED, _BOUNDED = "topi_intel.chunks_needed", "topi_intel.bounded"


def chunks_needed(count: Callable[[Expr], Expr]) -> dict[str, Any]:
    """Attributes for a stage: a work-group needs only its first `count(group_id)` chunks."""
    group_id = tirx.Var("group_id", "int32")
    return {_NEEDED: tirx.Let(group_id, tirx.const(0, "int32"), count(group_id))}  # A function: the value is unused.


def bound(sch: s_tir.Schedule, loop: Any) -> None:
    """Mark a loop over chunks. The first stage in it must have the work-group and the chunk as its first two axes."""
    sch.annotate(loop, _BOUNDED, 1)


def _replaced(expr: Expr, values: dict[tirx.Var, Expr]) -> Expr:
    return tvm_ffi.structural_map(expr, [(tirx.Var, lambda var: values.get(var, var))])


def with_bounded_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A scheduled function whose marked loops stop at the chunks that are needed."""
    loops = [loop for loop in collect(func.body, tirx.For) if _BOUNDED in loop.annotations]
    if not loops:
        return func
    (needed,) = (
        block.annotations[_NEEDED] for block in collect(func.body, s_tir.SBlock) if _NEEDED in block.annotations
    )
    extents = {}
    for loop in loops:
        starts = {inner.loop_var: inner.min for inner in collect(loop, tirx.For)}
        group_id, chunk, *_ = collect(loop, s_tir.SBlockRealize)[0].iter_values
        stride = sym.detect_linear_equation(chunk, [loop.loop_var])[0]
        count = _replaced(needed.body, {needed.var: _replaced(group_id, starts)})
        left = (count - _replaced(chunk, starts) + stride - 1) // stride
        extents[loop.loop_var] = tirx.max(tirx.min(loop.extent, left), 0)

    def bounded(loop: tirx.For) -> tirx.For:
        if loop.loop_var not in extents:
            return loop
        kept = {key: value for key, value in loop.annotations.items() if key != _BOUNDED}
        return tirx.For(loop.loop_var, loop.min, extents[loop.loop_var], loop.kind, loop.body, annotations=kept)

    return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.For, bounded)]))
