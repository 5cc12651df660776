"""Gathers and scatters by tensors of indices, for ONNX's operators and for Relax's.

Kernels wrap each index around, which serves negative ones and keeps a wrong one inside the tensor; the bounds that they
declare make it an error. A scatter is written as a gather, so that no two work-items write to one element: the updates
are sorted by their targets, and each element applies its own in the order given.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ..errors import Error
from ..ir import BOUNDS, Bounds, Shape, array_of, bounds_attr, call_te, check_size, constant, dtype_of, static_shape
from ..shapes.sizes import below, is_open, larger
from ..shapes.symbolic import expression
from .arithmetic import maximum, minimum, quotient
from .imperative import Array, Routine, call_routine
from .operand import Expr
from .sort import sort_order

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda x, y: x + y,
    "max": maximum,
    "mean": lambda x, y: x + y,
    "min": minimum,
    "mul": lambda x, y: x * y,
}


def _wrapped(index: Expr, size: int) -> Expr:
    """Narrow indices are widened first, since their type may not hold the size."""
    return (index if index.ty.dtype.bits >= 32 else index.astype("int32")) % size


def from_the_front(indices: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Constant indices, checked and with none negative. Several `sizes` lie along their last axis."""
    limits = np.asarray(sizes if len(sizes) != 1 else sizes[0], np.int64)
    if ((indices < -limits) | (indices >= limits)).any():
        raise Error(f"it has an index out of range for axes of {tuple(sizes)}")
    return indices.astype(np.int64) % np.maximum(limits, 1)


@dataclass(frozen=True)
class Indexer:
    """Emits the kernels of one operator. No tensor may be empty."""

    builder: relax.BlockBuilder
    what: str
    """The operator, as an error names it."""

    def take(self, table: relax.Expr, indices: relax.Expr, axis: int = 0, negative: bool = True) -> relax.Expr:
        """The slices of `table` along an axis that `indices` name. `negative` ones count from the end, if allowed."""
        shape, rank = static_shape(table), indices.ty.ndim

        def element(at: Sequence[Expr], x: te.Tensor, indices: te.Tensor) -> Expr:
            return x(*at[:axis], _wrapped(indices(*at[axis : axis + rank]), shape[axis]), *at[axis + rank :])

        result = (*shape[:axis], *static_shape(indices), *shape[axis + 1 :])
        return self._compute(result, element, table, indices, bounds=self._bounds(1, indices, shape[axis], negative))

    def gather_elements(self, data: relax.Expr, indices: relax.Expr, axis: int) -> relax.Expr:
        size = self._along(data, indices, axis)

        def element(at: Sequence[Expr], x: te.Tensor, indices: te.Tensor) -> Expr:
            return x(*at[:axis], _wrapped(indices(*at), size), *at[axis + 1 :])

        return self._compute(static_shape(indices), element, data, indices, bounds=self._bounds(1, indices, size))

    def gather_nd(self, data: relax.Expr, indices: relax.Expr, batch: int = 0) -> relax.Expr:
        """The last axis of `indices` runs over the axes of `data` after the `batch` that both share."""
        shape, (*outer, depth) = static_shape(data), static_shape(indices)
        sizes, rest = shape[batch : batch + depth], shape[batch + depth :]
        rows, bounds = self._merged(indices, sizes, 1)

        def element(at: Sequence[Expr], x: te.Tensor, rows: te.Tensor) -> Expr:
            return x(*at[:batch], _wrapped(rows(*at[: len(outer)]), math.prod(sizes)), *at[len(outer) :])

        table = self.builder.emit(relax.op.reshape(data, (*shape[:batch], math.prod(sizes), *rest)))
        return self._compute((*outer, *rest), element, table, rows, bounds=bounds)

    def scatter_nd(self, data: relax.Expr, indices: relax.Expr, updates: relax.Expr, reduction: str) -> relax.Expr:
        shape, (*outer, depth) = static_shape(data), static_shape(indices)
        (targets, bounds), rows = self._merged(indices, shape[:depth], 0), math.prod(shape[:depth])
        if (known := array_of(targets)) is None or is_open(rows):
            targets = self._compute(outer, lambda at, x: _wrapped(x(*at), rows).astype("int32"), targets, bounds=bounds)
        elif reduction == "none":
            return self._assign(data, known, updates, depth)
        return self._scatter(data, targets, updates, rows, reduction)

    def scatter_elements(
        self, data: relax.Expr, indices: relax.Expr, updates: relax.Expr, axis: int, reduction: str
    ) -> relax.Expr:
        shape, sizes, size = static_shape(data), static_shape(indices), self._along(data, indices, axis)

        def target(at: Sequence[Any], index: Any) -> Any:
            coordinates = (*at[:axis], index, *at[axis + 1 :])
            return sum(own.astype("int32") * math.prod(shape[other + 1 :]) for other, own in enumerate(coordinates))

        if (known := array_of(indices)) is not None and not is_open(*shape):
            targets = constant(target(np.indices(sizes, sparse=True), from_the_front(known, [size])))
        else:
            bounds = self._bounds(0, indices, size)
            targets = self._compute(sizes, lambda at, x: target(at, _wrapped(x(*at), size)), indices, bounds=bounds)
        return self._scatter(data, targets, updates, math.prod(shape), reduction)

    def _compute(
        self, shape: Sequence[int], element: Callable[..., Expr], *operands: relax.Expr, bounds: Bounds | None = None
    ) -> relax.Expr:
        def gather(*tensors: te.Tensor) -> te.Tensor:
            return te.compute(tuple(shape), lambda *at: element(at, *tensors), name="gather")

        check_size(shape, "its result")
        attrs = {BOUNDS: bounds_attr([bounds])} if bounds else None
        return self.builder.emit(call_te(self.builder, gather, operands, "gather", attrs))

    def _bounds(self, position: int, indices: relax.Expr, size: int, negative: bool = True, says: str = "") -> Bounds:
        low = -size if negative and not dtype_of(indices).startswith("u") else 0
        says = says or f"it takes {low} to {size - 1}"
        bounds = Bounds(position, low, size, f"an index of {self.what} is out of range: {says}")
        if (known := array_of(indices)) is not None and not is_open(size) and not bounds.hold_for(known):
            raise Error(bounds.message)
        return bounds

    def _along(self, data: relax.Expr, indices: relax.Expr, axis: int) -> int:
        """The size of the axis that elementwise indices run along. On the others, they must stay inside the data."""
        shape, sizes = static_shape(data), static_shape(indices)
        if len(sizes) != len(shape) or any(
            other != axis and below(shape[other], size) for other, size in enumerate(sizes)
        ):
            raise Error(f"indices of shape {sizes} reach past an input of shape {shape}")
        return shape[axis]

    def _merged(self, indices: relax.Expr, sizes: Shape, position: int) -> tuple[relax.Expr, Bounds]:
        """Tuples of indices into axes of `sizes`, each as one index into those axes merged; and its bounds."""
        outer, total = static_shape(indices)[:-1], math.prod(sizes)

        def element(at: Sequence[Expr], indices: te.Tensor) -> Expr:
            merged, inside = tirx.const(0, "int32"), tirx.const(True, "bool")
            for axis, size in enumerate(sizes):
                index = indices(*at, axis).astype("int64")
                merged = merged * size + (index % larger(size, 1)).astype("int32")
                inside = tirx.all(inside, index >= -size, index < size)
            return tirx.Select(inside, merged, expression(total))

        if (known := array_of(indices)) is not None and not is_open(*sizes):
            strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
            rows = constant(np.asarray(from_the_front(known, sizes) @ strides, np.int32))
        elif len(sizes) == 1:
            rows = self.builder.emit(relax.op.reshape(indices, outer))
        else:
            rows = self._compute(outer, element, indices)
        return rows, self._bounds(position, rows, total, says=f"it indexes axes of {sizes}")

    def _grouped(self, targets: relax.Expr, rows: int) -> tuple[relax.Expr, relax.Expr]:
        """The updates in the order of their targets, as (1, updates), and where in it each row's start."""
        if (known := array_of(targets)) is not None and not is_open(rows):
            order = np.argsort(known.ravel(), kind="stable")
            starts = np.searchsorted(known.ravel()[order], np.arange(rows + 1))
            return constant(order[None].astype(np.int32)), constant(starts.astype(np.int32))
        count = math.prod(static_shape(targets))
        order = sort_order(self.builder, self.builder.emit(relax.op.reshape(targets, (count,))), 0)

        def find_updates(code: Routine, targets: Array, order: Array, starts: Array) -> None:
            with code.items(rows + 1) as (row,):
                starts[row] = code.search(0, count, lambda at: targets[order[at]] < row)

        return order, call_routine(self.builder, find_updates, [targets, order], [((rows + 1,), "int32")])[0]

    def _scatter(
        self, data: relax.Expr, targets: relax.Expr, updates: relax.Expr, rows: int, reduction: str
    ) -> relax.Expr:
        """The data is `rows` rows, and each row of updates goes to the one that `targets` names."""
        if reduction != "none" and reduction not in _REDUCTIONS:
            raise Error(f"the reduction {reduction!r} is not supported; use one of {', '.join(_REDUCTIONS)}")
        shape, dtype = static_shape(data), dtype_of(data)
        width, wide = math.prod(shape) // rows, "float32" if "float" in dtype else "int32" if dtype == "bool" else dtype

        def scatter(code: Routine, data: Array, updates: Array, order: Array, starts: Array, result: Array) -> None:
            with code.items(rows, width) as (row, column):
                value, end = code.variable(data[row * width + column], "value", wide), starts[row + 1]
                first = code.let(tirx.max(starts[row], end - 1) if reduction == "none" else starts[row], "first")
                with code.loop(end - first, "step") as step:
                    update = code.let(updates[order[first + step] * width + column].astype(wide), "update")
                    value.value = update if reduction == "none" else _REDUCTIONS[reduction](value.value, update)
                if reduction == "mean":  # The element's own value counts as one.
                    divide = quotient if wide == "float32" else tirx.floordiv
                    value.value = divide(value.value, (end - first + 1).astype(wide))
                result[row * width + column] = value.value

        return call_routine(self.builder, scatter, [data, updates, *self._grouped(targets, rows)], [(shape, dtype)])[0]

    def _assign(self, data: relax.Expr, rows: np.ndarray, updates: relax.Expr, depth: int) -> relax.Expr:
        """How PyTorch exports assignment to a slice. As a formula, it fuses."""
        shape = static_shape(data)
        chosen = np.full(shape[:depth], -1, np.int32)
        chosen.flat[rows.ravel()] = np.arange(rows.size)

        def element(at: Sequence[Expr], x: te.Tensor, updates: te.Tensor, chosen: te.Tensor) -> Expr:
            row = chosen(*at[:depth])
            return tirx.Select(row < 0, x(*at), updates(tirx.max(row, 0), *at[depth:]))

        updates = self.builder.emit(relax.op.reshape(updates, (rows.size, *shape[depth:])))
        return self._compute(shape, element, data, updates, constant(chosen))
