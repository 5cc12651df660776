"""Scatters, written as gathers, so that no two work-items write to one place.

The updates are sorted by their targets. Each element then finds its own, and applies them in the order given.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ...compute import activations
from ...compute.ordering import sort_order
from ...compute.routines import Array, Routine, call_routine
from ...errors import Error
from ...ir import array_of
from ..network import device_constant
from ..table import Node, Value, converter, value_shape
from .gathers import checked_indices, element_axis, merged_indices

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda x, y: x + y,
    "max": activations.maximum,
    "min": activations.minimum,
    "mul": lambda x, y: x * y,
}


def _grouped(node: Node, targets: relax.Expr, rows: int) -> tuple[relax.Expr, relax.Expr]:
    """The updates in the order of their targets, as (1, updates), and where in it each row's start."""
    if (known := array_of(targets)) is not None:
        order = np.argsort(known.ravel(), kind="stable")
        starts = np.searchsorted(known.ravel()[order], np.arange(rows + 1))
        return device_constant(order[None].astype(np.int32)), device_constant(starts.astype(np.int32))
    count = math.prod(value_shape(targets))
    places = sort_order(node.builder, node.emit(relax.op.reshape(targets, (count,))), 0)

    def find_updates(code: Routine, targets: Array, order: Array, starts: Array) -> None:
        with code.items(rows + 1) as (row,):
            starts[row] = code.search(0, count, lambda at: targets[order[at]] < row)

    return places, call_routine(node.builder, find_updates, [targets, places], [((rows + 1,), "int32")])[0]


def _scatter(node: Node, targets: relax.Expr, rows: int) -> relax.Expr:
    """The data is `rows` rows, and each row of updates goes to the one that `targets` names."""
    reduction, width = node.get("reduction", "none"), math.prod(node.shape()) // rows
    if reduction != "none" and reduction not in _REDUCTIONS:
        raise Error(f"the reduction {reduction!r} is not supported; use one of {', '.join(_REDUCTIONS)}")
    wide = "float32" if "float" in node.dtype() else "int32" if node.dtype() == "bool" else node.dtype()

    def scatter(code: Routine, data: Array, updates: Array, order: Array, starts: Array, result: Array) -> None:
        with code.items(rows, width) as (row, column):
            value, end = code.variable(data[row * width + column], "value", wide), starts[row + 1]
            first = code.let(tirx.max(starts[row], end - 1) if reduction == "none" else starts[row], "first")
            with code.loop(end - first, "step") as step:
                update = code.let(updates[order[first + step] * width + column].astype(wide), "update")
                value.value = update if reduction == "none" else _REDUCTIONS[reduction](value.value, update)
            result[row * width + column] = value.value

    operands = [node.tensor(0), node.tensor(2), *_grouped(node, targets, rows)]
    return call_routine(node.builder, scatter, operands, [(node.shape(), node.dtype())])[0]


def _assign(node: Node, rows: np.ndarray, depth: int) -> relax.Expr:
    """How PyTorch exports assignment to a slice. As a formula, it fuses."""
    shape = node.shape()
    chosen = np.full(shape[:depth], -1, np.int32)
    chosen.flat[rows.ravel()] = np.arange(rows.size)

    def element(at: Sequence[tirx.Var], x: te.Tensor, updates: te.Tensor, chosen: te.Tensor) -> tirx.Expr:
        row = chosen(*at[:depth])
        return tirx.Select(row < 0, x(*at), updates(tirx.max(row, 0), *at[depth:]))

    updates = node.emit(relax.op.reshape(node.tensor(2), (rows.size, *shape[depth:])))
    return node.compute(shape, element, node.tensor(0), updates, device_constant(chosen))


@converter("ScatterND", fold=True)
def _scatter_nd(node: Node) -> Value:
    shape, (*outer, depth) = node.shape(), node.shape(1)
    if depth > len(shape) or math.prod(node.shape(2)) != math.prod((*outer, *shape[depth:])):
        raise Error(f"its indices of shape {node.shape(1)} do not fit updates of {node.shape(2)} and data of {shape}")
    if 0 in node.shape(2):
        return node.value(0)
    (targets, bounds), rows = merged_indices(node, shape[:depth], 0), math.prod(shape[:depth])
    if (known := array_of(targets)) is None:
        targets = node.compute(outer, lambda at, x: (x(*at) % rows).astype("int32"), targets, bounds=[bounds])
    elif node.get("reduction", "none") == "none":
        return _assign(node, known, depth)
    return _scatter(node, targets, rows)


@converter("Scatter", "ScatterElements", fold=True)
def _scatter_elements(node: Node) -> Value:
    shape, sizes, axis = node.shape(), node.shape(1), element_axis(node)
    if sizes != node.shape(2):
        raise Error(f"its indices of shape {sizes} do not fit updates of {node.shape(2)}")
    if 0 in sizes:
        return node.value(0)

    def target(at: Sequence[Any], index: Any) -> Any:
        places = (*at[:axis], index % shape[axis], *at[axis + 1 :])
        return sum(place.astype("int32") * math.prod(shape[other + 1 :]) for other, place in enumerate(places))

    if (known := checked_indices(node, [shape[axis]])) is not None:
        return _scatter(node, device_constant(target(np.indices(sizes, sparse=True), known)), math.prod(shape))
    bounds = [node.bounds(0, -shape[axis], shape[axis])]
    targets = node.compute(sizes, lambda at, indices: target(at, indices(*at)), node.indices(1), bounds=bounds)
    return _scatter(node, targets, math.prod(shape))
