"""Writes into a cache of keys or values, as formulas for one element of the updated cache."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import te, tirx

from ..shapes.symbolic import extents_of
from .operand import Expr


def appended(at: Sequence[Expr], starts: te.Tensor, *, past: te.Tensor | None, new: te.Tensor | None) -> Expr:
    """Each sequence's past up to its start, then the new rows, then zeros. All are (batch, heads, length, depth)."""
    (batch, head, row, column), dtype = at, next(str(each.dtype) for each in (new, past) if each is not None)
    before = after = zero = tirx.const(0, dtype)
    step = row - starts(batch)
    if past is not None:
        before = past(batch, head, tirx.min(row, extents_of(past)[2] - 1), column)
    if new is not None:
        length = extents_of(new)[2]
        after = tirx.Select(step < length, new(batch, head, tirx.max(tirx.min(step, length - 1), 0), column), zero)
    return tirx.Select(step < 0, before, after)


def overwritten(at: Sequence[Expr], cache: te.Tensor, update: te.Tensor, starts: te.Tensor, *, axis: int) -> Expr:
    """A cache of fixed size, with an update from each sequence's start on. The update wraps around the end."""
    length = extents_of(update)[axis]
    step = (at[axis] - starts(at[0])) % extents_of(cache)[axis]
    return tirx.Select(step < length, update(*at[:axis], tirx.min(step, length - 1), *at[axis + 1 :]), cache(*at))
