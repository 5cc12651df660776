"""3-D convolutions and pools, rewritten as the 2-D ones that have templates.

NCDHW is also an image of D × H rows. A 2-D window reads that image through a move, which is never stored, and which
lines up the rows that the 3-D window meets. What follows such a layer works on the image too, so that it stays packed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, relax, te
from tvm.relax import op

from ...ir import array_of, bindings_of, call_te, constant, dtype_of, op_name, shape_of, static_shape
from ...kernels.conv import volumes
from ...kernels.conv.phases import phase_kernels
from ...kernels.conv.volumes import Slide
from ...kernels.operand import Shape
from ...kernels.window import taps_on_image
from ...shapes.symbolic import relax_shape
from ...workloads.base import FLOATS, span
from ..elementwise import is_elementwise, tensors_of, with_tensors
from ..rewriter import Rewriter, rewrite
from .canonical import canonical
from .constants import fold_constants
from .reductions import along_axes


def _as_image(shape: Shape) -> Shape:
    return (*shape[:2], shape[2] * shape[3], shape[4])


def _numbers(attrs: Any, *names: str) -> list[list[int]]:
    return [[int(number) for number in getattr(attrs, name)] for name in names]


class _Flattener(Rewriter):
    """Rebuilds a block with images in the place of volumes."""

    def __init__(self, module: ir.IRModule) -> None:
        super().__init__(module, (fold_constants, canonical, lambda _, call: self._rule(call)))
        self._volumes: set[relax.Expr] = set()

    def _rule(self, call: relax.Call) -> relax.Expr | None:
        name, shape = op_name(call), shape_of(call)
        if shape is None or len(shape) != 5 or 0 in shape:
            return None
        return self._window(call) if name in _WINDOWS else self._follower(call, shape)

    def reshape(self, value: relax.Expr, shape: Sequence[int]) -> relax.Expr:
        return self.emit(op.reshape(value, relax_shape(shape)))

    def image(self, value: relax.Expr) -> relax.Expr:
        shape = static_shape(value)
        return self.reshape(value, _as_image((1,) * (5 - len(shape)) + shape))

    def volume(self, image: relax.Expr, shape: Shape) -> relax.Expr:
        self._volumes.add(result := self.reshape(image, shape))
        return result

    def formula(self, define: Callable[..., te.Tensor], value: relax.Expr, *args: Any) -> relax.Expr:
        return self.emit(call_te(self.functions, lambda x: define(x, *args), [value], define.__name__))

    def unfolded(self, data: relax.Expr, depth: Slide, height: Slide, rows: int, fill: float = 0) -> relax.Expr:
        if rows == 1 and all((s.stride, s.before, s.outputs) == (1, 0, s.size) for s in (depth, height)):
            return self.image(data)
        return self.formula(volumes.unfolded, self.image(data), depth, height, rows, fill)

    def _window(self, call: relax.Call) -> relax.Expr | None:
        name, attrs = op_name(call), call.attrs
        if any(shape_of(arg) is None or 0 in static_shape(arg) or dtype_of(arg) not in FLOATS for arg in call.args):
            return None
        given = [attrs.data_layout, attrs.kernel_layout] if "conv" in name else [attrs.layout]
        wanted = ["NCDHW", "IODHW" if "transpose" in name else "OIDHW"][: len(given)]
        layouts = [*zip(given, wanted, strict=True), ("NCDHW", attrs.out_layout)]
        if dtype_of(call) != dtype_of(call.args[0]) or any(sorted(old) != sorted(new) for old, new in layouts):
            return None
        *orders, last = ([old.index(letter) for letter in new] for old, new in layouts)
        operands = [self.emit(op.permute_dims(*pair)) for pair in zip(call.args, orders, strict=True)]
        shape = tuple(static_shape(call)[attrs.out_layout.index(letter)] for letter in "NCDHW")
        image = _WINDOWS[name](self, attrs, shape, *operands)
        return None if image is None else self.emit(op.permute_dims(self.volume(image, shape), last))

    def _follower(self, call: relax.Call, shape: Shape) -> relax.Expr | None:
        """An operator on a layer's result that treats depth and height alike."""
        name = op_name(call)
        if along := along_axes(call):
            if along.data not in self._volumes or (2 in along.axes) != (3 in along.axes):
                return None
            axes = sorted({axis - (axis > 2) for axis in along.axes})
            return self.volume(self.emit(along.on(self.image(along.data), axes)), shape)
        operands = list(getattr(call.args[0], "fields", [])) if name == "concat" else tensors_of(call)
        if self._volumes.isdisjoint(operands):
            return None
        if not (call.attrs.axis in (1, -4) if name == "concat" else is_elementwise(self, call)):
            return None
        if any(own is None or (1, 1, 1, *own)[-3:-1] not in ((1, 1), shape[2:4]) for own in map(shape_of, operands)):
            return None
        images = [self.image(each) if each.ty.ndim else each for each in operands]
        return self.volume(
            self.emit(op.concat(images, 1)) if name == "concat" else with_tensors(self, call, images), shape
        )


def _slides(data: relax.Expr, shape: Shape, *window: Sequence[int]) -> list[Slide]:
    """`window` is the kernel, the strides, the dilation and the padding."""
    return [Slide(*axis) for axis in zip(static_shape(data)[2:], shape[2:], *window, strict=False)]


def _convolved(
    graph: _Flattener, data: relax.Expr, weight: relax.Expr, slides: Sequence[Slide], after: int, groups: int
) -> relax.Expr:
    depth, height, width = slides
    rows, source = depth.taps * height.taps, graph.producer(data)
    zero = array_of(source.args[2]) if source is not None and op_name(source) == "dequantize" else None
    if source is not None and zero is not None and zero.size == 1 and shape_of(source.args[1]) in ((), (1,)):
        # It is the bytes that move, so that the product is still found to be one of integers.
        scalars = (graph.reshape(each, ()) for each in source.args[1:])
        moved = graph.unfolded(source.args[0], depth, height, rows, zero.item())
        image = graph.emit(op.dequantize(moved, *scalars, out_dtype=dtype_of(data)))
    else:
        image = graph.unfolded(data, depth, height, rows)
    window = (rows, width.stride), (0, width.before, 0, after), (1, width.dilation)
    return graph.emit(op.nn.conv2d(image, graph.image(weight), *window, groups))


def _conv(graph: _Flattener, attrs: Any, shape: Shape, data: relax.Expr, weight: relax.Expr) -> relax.Expr:
    slides = _slides(data, shape, static_shape(weight)[2:], *_numbers(attrs, "strides", "dilation", "padding"))
    return _convolved(graph, data, weight, slides, int(attrs.padding[5]), int(attrs.groups))


def _phase_weights(
    graph: _Flattener, weight: relax.Expr, groups: int, strides: Sequence[int], dilation: Sequence[int]
) -> relax.Expr:
    """A transposed convolution's weights, as those of a plain one with a channel for each output and phase."""
    inputs, outputs, *kernel = static_shape(weight)
    count, sources = math.prod(kernel), phase_kernels(kernel, strides, dilation)
    taps = sources.shape[1:]
    zeros = constant(np.zeros((inputs, outputs, 1), dtype_of(weight)))
    padded = graph.emit(op.concat([graph.reshape(weight, (inputs, outputs, count)), zeros], 2))
    taken = graph.emit(op.take(padded, constant(sources.ravel()), 2))
    grouped = graph.reshape(taken, (groups, inputs // groups, outputs * math.prod(strides), math.prod(taps)))
    turned = graph.emit(op.permute_dims(grouped, [0, 2, 1, 3]))
    return graph.reshape(turned, (groups * outputs * math.prod(strides), inputs // groups, *taps))


def _transposed(graph: _Flattener, attrs: Any, shape: Shape, data: relax.Expr, weight: relax.Expr) -> relax.Expr:
    strides, dilation, padding, extra = _numbers(attrs, "strides", "dilation", "padding", "output_padding")
    spans, groups = [*map(span, static_shape(weight)[2:], dilation)], int(attrs.groups)
    weight = _phase_weights(graph, weight, groups, strides, dilation)
    more = [max((spans[axis] - 1 - padding[3 + axis] + extra[axis]) // strides[axis], 0) for axis in range(3)]
    axes = zip(static_shape(data)[2:], more, static_shape(weight)[2:], strict=True)
    slides = [Slide(size, size + after, taps, 1, 1, taps - 1) for size, after, taps in axes]
    phases = _convolved(graph, data, weight, slides, more[2], groups)
    return graph.formula(volumes.interleaved, phases, slides[1].outputs, shape, strides, padding[:3])


def _on_image(slide: Slide) -> Slide:
    """Without the taps that only ever meet padding."""
    taps = taps_on_image(slide.size, slide.taps, slide.stride, slide.dilation, slide.before, slide.outputs)
    return dataclasses.replace(slide, taps=len(taps), before=slide.before - taps.start * slide.dilation)


def _pool(graph: _Flattener, attrs: Any, shape: Shape, data: relax.Expr, averages: bool) -> relax.Expr:
    *slides, width = _slides(data, shape, *_numbers(attrs, "pool_size", "strides", "dilation", "padding"))
    (padding,), (depth, height) = _numbers(attrs, "padding"), map(_on_image, slides)
    rows, padded = depth.taps * height.taps, bool(attrs.count_include_pad)
    whole = [depth, height] == slides and not attrs.ceil_mode and (padded or not any(padding[:2] + padding[3:5]))
    if averages and not whole:  # Dividing by a power of two first costs the true division no digit.
        rows = 1 << (rows - 1).bit_length()
    image = graph.unfolded(data, depth, height, rows, 0 if averages else -math.inf)
    window = (rows, width.taps), (rows, width.stride), (0, width.before, 0, padding[5]), (1, width.dilation)
    pooled = graph.emit((op.nn.avg_pool2d if averages else op.nn.max_pool2d)(image, *window, attrs.ceil_mode, padded))
    if whole or not averages:
        return pooled
    counted = [(-s.before * padded, s.size + after * padded) for s, after in zip(slides, padding[3:5], strict=True)]
    return graph.formula(volumes.recounted, pooled, slides, counted, rows)


def _adaptive_pool(graph: _Flattener, _attrs: Any, shape: Shape, data: relax.Expr) -> relax.Expr | None:
    if shape[2:] == (1, 1, 1):
        return graph.emit(op.mean(graph.image(data), [2, 3], keepdims=True))
    window, left = zip(
        *(divmod(int(a), int(b)) for a, b in zip(static_shape(data)[2:], shape[2:], strict=True)), strict=True
    )
    return None if any(left) else graph.image(graph.emit(op.nn.avg_pool3d(data, window, window)))


_WINDOWS: dict[str, Callable[..., relax.Expr | None]] = {
    "nn.conv3d": _conv,
    "nn.conv3d_transpose": _transposed,
    "nn.max_pool3d": functools.partial(_pool, averages=False),
    "nn.avg_pool3d": functools.partial(_pool, averages=True),
    "nn.adaptive_avg_pool3d": _adaptive_pool,
}


def volumes_as_images(module: ir.IRModule) -> ir.IRModule:
    """Follows the sharing of subexpressions: a move that two layers shared would be stored."""
    bodies = (each for each in module.functions.values() if isinstance(each, relax.Function))
    if not any(op_name(binding.value) in _WINDOWS for body in bodies for binding in bindings_of(body)):
        return module
    return rewrite(module, lambda: _Flattener(module))
