"""Scatters, written as gathers: each output element looks for its updates, so no two work-items write to one place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ...errors import Error
from ..network import device_constant
from ..table import Node, Value, converter
from .indexing import check_indices

_PRODUCT = te.comm_reducer(lambda x, y: x * y, lambda dtype: tirx.const(1, dtype), name="product")
# How updates combine with each other, what stands for none, and how they combine with the data.
_REDUCTIONS: dict[str, tuple[Any, Callable[[str], tirx.Expr], Callable[..., relax.Expr]]] = {
    "add": (te.sum, lambda dtype: tirx.const(0, dtype), relax.op.add),
    "max": (te.max, tirx.min_value, relax.op.maximum),
    "min": (te.min, tirx.max_value, relax.op.minimum),
    "mul": (_PRODUCT, lambda dtype: tirx.const(1, dtype), relax.op.multiply),
}
Index = Sequence[Any]


def _scatter(
    node: Node,
    indices: relax.Expr,
    updates: relax.Expr,
    count: int,
    hits: Callable[[Index, Any, te.Tensor], tirx.Expr],
    source: Callable[[Index, Any], Index],
) -> relax.Expr:
    """An element has `count` candidates. `hits` tells whether one is aimed at it, and `source` where it is."""
    reduction = node.get("reduction", "none")
    if reduction == "none":

        def last_hit(at: Index, indices: te.Tensor) -> tirx.Expr:
            candidate = te.reduce_axis((0, count), "candidate")
            chosen = tirx.Select(hits(at, candidate, indices), candidate.var.astype("int32"), tirx.const(-1, "int32"))
            return te.max(chosen, candidate)

        return _replace(node, updates, node.compute(node.shape(), last_hit, indices), source)
    if reduction not in _REDUCTIONS:
        raise Error(f"the reduction {reduction!r} is not supported; use one of {', '.join(_REDUCTIONS)}")
    reducer, neutral, combine = _REDUCTIONS[reduction]

    def reduced(at: Index, indices: te.Tensor, updates: te.Tensor) -> tirx.Expr:
        candidate = te.reduce_axis((0, count), "candidate")
        term = tirx.Select(hits(at, candidate, indices), updates(*source(at, candidate)), neutral(node.dtype()))
        return reducer(term, candidate)

    return combine(node.tensor(0), node.compute(node.shape(), reduced, indices, updates))


def _replace(node: Node, updates: relax.Expr, chosen: relax.Expr, source: Callable[[Index, Any], Index]) -> relax.Expr:
    """The data, with updates where `chosen`, a table over its leading axes, is not negative."""

    def element(at: Index, x: te.Tensor, updates: te.Tensor, chosen: te.Tensor) -> tirx.Expr:
        candidate = chosen(*at[: len(chosen.shape)])
        return tirx.Select(candidate < 0, x(*at), updates(*source(at, tirx.max(candidate, 0))))

    return node.compute(node.shape(), element, node.tensor(0), updates, chosen)


@converter("ScatterND", fold=True)
def _scatter_nd(node: Node) -> Value:
    shape, known = node.shape(), node.known(1)
    *outer, depth = node.shape(1)
    count = math.prod(outer)
    check_indices(node, shape[:depth])
    if not count:
        return node.value(0)
    updates = node.emit(relax.op.reshape(node.tensor(2), (count, *shape[depth:])))

    def source(at: Index, row: Any) -> Index:
        return (row, *at[depth:])

    def hits(at: Index, row: Any, indices: te.Tensor) -> tirx.Expr:
        return tirx.all(*(indices(row, axis) % shape[axis] == at[axis] for axis in range(depth)))

    if known is not None and node.get("reduction", "none") == "none":  # How PyTorch exports assignment to a slice.
        chosen = np.full(shape[:depth], -1, np.int32)
        chosen[tuple(known.reshape(count, depth).T)] = np.arange(count)
        return _replace(node, updates, device_constant(chosen), source)
    return _scatter(node, node.emit(relax.op.reshape(node.tensor(1), (count, depth))), updates, count, hits, source)


@converter("Scatter", "ScatterElements", fold=True)
def _scatter_elements(node: Node) -> Value:
    shape, sizes, axis = node.shape(), node.shape(1), node.axis(node.get("axis", 0))
    check_indices(node, shape[axis])
    if sizes != node.shape(2) or len(sizes) != len(shape):
        raise Error(f"its indices of shape {sizes} do not fit updates of {node.shape(2)} and data of {shape}")
    if 0 in sizes:
        return node.value(0)

    def source(at: Index, place: Any) -> Index:
        return [place if other == axis else tirx.min(i, sizes[other] - 1) for other, i in enumerate(at)]

    def hits(at: Index, place: Any, indices: te.Tensor) -> tirx.Expr:
        inside = [i < sizes[other] for other, i in enumerate(at) if other != axis]
        return tirx.all(indices(*source(at, place)) % shape[axis] == at[axis], *inside)

    return _scatter(node, node.tensor(1), node.tensor(2), sizes[axis], hits, source)
