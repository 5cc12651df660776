"""Slices and concatenations that undo each other."""

from __future__ import annotations

import itertools

from tvm import relax

from ...ir import RESHAPES, Cut, cut_of, op_name, shape_of
from ...shapes.sizes import is_open
from ..rewriter import Rewriter

_FARTHEST = 4
"""Operators that a slice looks back through."""


def _parts(call: relax.Expr | None) -> list[relax.Expr]:
    """Those of a concatenation whose shapes are known."""
    if call is None or op_name(call) != "concat" or call.attrs.axis is None or not shape_of(call):
        return []
    parts = list(getattr(call.args[0], "fields", ()))
    return parts if all(map(shape_of, parts)) else []


def _without_slicing(rewriter: Rewriter, cut: Cut, reach: int) -> relax.Expr | None:
    """The slice, if it can be put together from whole values."""
    shape, call = shape_of(cut.data) or (), rewriter.producer(cut.data)
    if (cut.start, cut.stop) == (0, shape[cut.axis]):
        return cut.data
    if call is None or not reach:
        return None
    if op_name(call) in RESHAPES and (shape_of(call.args[0]) or ())[: cut.axis + 1] == shape[: cut.axis + 1]:
        source = _without_slicing(rewriter, cut._replace(data=call.args[0]), reach - 1)
        result = (*shape[: cut.axis], cut.stop - cut.start, *shape[cut.axis + 1 :])
        return None if source is None or is_open(*result) else rewriter.emit(relax.op.reshape(source, result))
    if not (parts := _parts(call)):
        return None
    axis = call.attrs.axis % len(shape)
    cuts = [cut._replace(data=part) for part in parts]
    if axis == cut.axis:
        edges = itertools.pairwise([0, *itertools.accumulate((shape_of(part) or ())[axis] for part in parts)])
        cuts = [
            Cut(part, axis, max(cut.start, start) - start, min(cut.stop, stop) - start)
            for part, (start, stop) in zip(parts, edges, strict=True)
            if max(cut.start, start) < min(cut.stop, stop)
        ]
    pieces = [_without_slicing(rewriter, each, reach - 1) for each in cuts]
    if any(piece is None for piece in pieces):
        return None
    return pieces[0] if len(pieces) == 1 else rewriter.emit(relax.op.concat(pieces, axis))


def slice_of_parts(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """A slice that picks whole parts of an earlier concatenation reads those."""
    cut = cut_of(call)
    return None if cut is None else _without_slicing(rewriter, cut, _FARTHEST)


def parts_of_one(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Where a concatenation holds all the slices of a value in their order, it reads the value."""
    parts = _parts(call)
    cuts = [cut_of(rewriter.producer(part)) for part in parts]
    for first, cut in enumerate(cuts):
        if cut is None or cut.start or cut.axis != call.attrs.axis % call.ty.ndim:
            continue
        stop = 0
        for last, other in enumerate(cuts[first:], first):
            if other is None or not other.data.same_as(cut.data) or (other.axis, other.start) != (cut.axis, stop):
                break
            if (stop := other.stop) == (shape_of(cut.data) or ())[cut.axis]:
                joined = [*parts[:first], cut.data, *parts[last + 1 :]]
                return joined[0] if len(joined) == 1 else rewriter.emit(relax.op.concat(joined, cut.axis))
    return None
