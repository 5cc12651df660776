"""Pools. Maxima and averages are Relax's operators, which have templates; the rest are defined here."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ....errors import Error
from ....kernels.window import taps_on_image
from ....shapes.sizes import is_open
from ....workloads.base import ceil_padding
from ..table import Node, converter
from .window import Window, padded_input, read_window


def _geometry(node: Node) -> tuple[Window, tuple[int, ...]]:
    """The window, and the result's shape."""
    window = read_window(node, node.get("kernel_shape"))
    return window, (*node.shape()[:2], *window.output_sizes(node.shape()[2:], _ceil_mode(node)))


def _ceil_mode(node: Node) -> bool:
    return bool(node.get("ceil_mode")) and not node.get("auto_pad", "").startswith("SAME")


def _relax_pool(node: Node, window: Window, kind: str) -> relax.Expr:
    pool = getattr(relax.op.nn, f"{kind}_pool{len(window.kernel)}d")
    geometry = window.kernel, window.strides, window.padding, window.dilation
    return node.builder.normalize(
        pool(node.tensor(0), *geometry, _ceil_mode(node), bool(node.get("count_include_pad")))
    )


def _direct_pool(node: Node, kind: str) -> relax.Expr | None:
    """None where the padding must become a part of the input."""
    window = _geometry(node)[0]
    if is_open(*window.padding):
        return None
    if not (_ceil_mode(node) and is_open(*node.shape()[2:])):
        return _relax_pool(node, window, kind)
    if node.get("count_include_pad") and any(window.padding):
        return None
    # Relax has no formula for an open size that is rounded up. More padding, which is not counted, gives the same.
    after = [ceil_padding(*axis) for axis in zip(window.spans, window.strides, window.after, strict=True)]
    return _relax_pool(dataclasses.replace(node, attributes={}), dataclasses.replace(window, after=after), kind)


def _over_windows(node: Node, reducer: Any, neutral: tirx.Expr, term: Callable[..., Any], *operands: Any) -> relax.Expr:
    """`term(output index, input index, *operands)`, reduced over the part of each window that is inside the input."""
    window, shape = _geometry(node)

    def element(at: Sequence[tirx.Var], *tensors: te.Tensor) -> tirx.Expr:
        taps, coordinates = [], []
        for axis, (size, stride, step) in enumerate(
            zip(node.shape()[2:], window.strides, window.dilation, strict=True)
        ):
            reach = taps_on_image(size, window.kernel[axis], stride, step, window.before[axis], shape[2 + axis])
            taps.append(te.reduce_axis((0, len(reach)), f"tap{axis}"))
            coordinates.append(at[2 + axis] * stride + (taps[-1] + reach.start) * step - window.before[axis])
        inside = [
            tirx.all(coordinate >= 0, coordinate < size)
            for coordinate, size in zip(coordinates, node.shape()[2:], strict=True)
        ]
        return reducer(tirx.if_then_else(tirx.all(*inside), term(at, (*at[:2], *coordinates), *tensors), neutral), taps)

    return node.compute(shape, element, *operands)


def _window_sums(node: Node, x: relax.Expr) -> relax.Expr:
    zero = tirx.const(0, "float32")
    return _over_windows(node, te.sum, zero, lambda at, coordinate, x: x(*coordinate).astype("float32"), x)


@converter("MaxPool")
def _max_pool(node: Node) -> list[relax.Expr]:
    if (largest := _direct_pool(node, "max")) is None:
        (window, shape), lowest = _geometry(node), -math.inf if "float" in node.dtype() else np.iinfo(node.dtype()).min
        largest = _relax_pool(*padded_input(node, window, shape[2:], lowest), "max")
    largest = node.emit(largest)
    return [largest, _max_indices(node, largest)] if node.wants(1) else [largest]


def _max_indices(node: Node, largest: relax.Expr) -> relax.Expr:
    shape, none = node.shape(), tirx.max_value("int32")

    def flat_index(at: Sequence[Any], coordinate: Sequence[Any], x: te.Tensor, largest: te.Tensor) -> tirx.Expr:
        index = sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(coordinate))
        return tirx.Select(x(*coordinate) < largest(*at), none, tirx.convert(index).astype("int32"))

    first = _over_windows(node, te.min, none, flat_index, node.tensor(0), largest)

    def stored(at: Sequence[Any], first: te.Tensor) -> tirx.Expr:
        index, area = first(*at).astype("int64"), math.prod(shape[2:])
        if not node.get("storage_order"):
            return index
        coordinates = [index // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(2, len(shape))]
        return index // area * area + sum(
            coordinate * math.prod(shape[2 : 2 + axis]) for axis, coordinate in enumerate(coordinates)
        )

    return node.compute(_geometry(node)[1], stored, first)


@converter("AveragePool")
def _average_pool(node: Node) -> relax.Expr:
    if (means := _direct_pool(node, "avg")) is not None:
        return means
    # The padding becomes a part of the input, so the mean of ones says how much of each window counts.
    window, shape = _geometry(node)
    sizes, counted = node.shape()[2:], window
    if node.get("count_include_pad"):
        sizes = tuple(map(sum, zip(sizes, window.before, window.after, strict=True)))
        counted = dataclasses.replace(window, before=[0] * len(sizes))
    ones = node.emit(relax.op.ones((1, 1, *sizes), node.dtype()))
    mask = dataclasses.replace(node, inputs=[ones], expression=lambda _: ones)
    sums, shares = (
        _relax_pool(*padded_input(*each, shape[2:], 0), "avg") for each in ((node, window), (mask, counted))
    )
    return relax.op.divide(sums, shares)


@converter("LpPool")
def _lp_pool(node: Node) -> relax.Expr:
    power = node.get("p", 2)
    magnitude = relax.op.astype(relax.op.abs(node.tensor(0)), "float32")
    sums = _window_sums(node, node.emit(relax.op.power(magnitude, node.scalar(power, "float32"))))
    return relax.op.astype(relax.op.power(sums, node.scalar(1 / power, "float32")), node.dtype())


@converter("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> relax.Expr:
    if len(node.shape()) < 3:
        raise Error(f"its input of shape {node.shape()} has no spatial axis")
    reduce = relax.op.max if node.proto.op_type == "GlobalMaxPool" else relax.op.mean
    return reduce(node.tensor(0), list(range(2, len(node.shape()))), keepdims=True)
