"""Pools and softmax."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..shapes.sizes import Need, below
from .base import FLOATS, IMAGE, Shape, Sizes, Slot, Workload, span, taps, window_count
from .draws import CHANNELS, Draw


@dataclass(frozen=True)
class Pool2d(Workload):
    """Max or average pooling, sized as in ONNX. The overhang of `ceil_mode` is never counted."""

    operator = "pool2d"
    _open = IMAGE
    data: Shape
    kernel: Sizes
    kind: str = "max"
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1
    ceil_mode: bool = False
    count_include_pad: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._window()
        self._numbers("kernel", 2, spread=True)
        self._one_of("kind", ("max", "avg"))
        self._one_of("ceil_mode", (False, True))
        self._one_of("count_include_pad", (False, True))
        self._one_of("dtype", FLOATS)
        fits = not any(below(size, 1) for size in self.output)
        self._require(fits, f"the kernel {self.kernel} leaves no output from data {self.data}")

    def needs(self) -> list[Need]:
        return self._window_needs()

    def _windows(self, axis: int) -> int:
        reach, (before, after) = span(self.kernel[axis], self.dilation[axis]), self.padding[axis::2]
        return window_count(self.data[2 + axis], reach, self.stride[axis], before, after, self.ceil_mode)

    @property
    def output(self) -> Shape:
        return (*self.data[:2], self._windows(0), self._windows(1))

    @property
    def flops(self) -> int:
        return math.prod((*self.output, *self.kernel))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("data", self.data, self.dtype, through="pixels", dequantizes=True),)

    def reference(self, data: np.ndarray) -> Any:
        if self.kind == "max":
            return np.max([seen for *_, seen in taps(self, data, -np.inf)], axis=0)
        counted, window = np.ones((1, 1, *data.shape[2:])), self
        if self.count_include_pad:
            top, left, bottom, right = self.padding
            counted = np.pad(counted, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=1)
            window = Pool2d(counted.shape, self.kernel, "avg", self.stride, 0, self.dilation, self.ceil_mode)
        counts = np.sum([seen for *_, seen in taps(window, counted, 0)], axis=0)
        total = sum(seen for *_, seen in taps(self, data, 0))
        return total / np.maximum(counts[:, :, : self.output[2], : self.output[3]], 1)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        kernel, window = draw.between(1, 4, 2), draw.window()
        window["padding"] = tuple(draw.between(0, size - 1) for size in kernel * 2)
        flags = dict(ceil_mode=draw.one(False, True), count_include_pad=draw.one(False, True))
        return cls(draw.image(draw.one(3, *CHANNELS)), kernel, draw.one("max", "avg"), **flags, **window)


@dataclass(frozen=True)
class GlobalPool(Workload):
    """The average, maximum or sum of each channel's image."""

    operator = "global_pool"
    _open = IMAGE
    data: Shape
    kind: str = "avg"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._numbers("data", 4)
        self._one_of("kind", ("max", "avg", "sum"))
        self._one_of("dtype", FLOATS)

    @property
    def output(self) -> Shape:
        return (*self.data[:2], 1, 1)

    @property
    def flops(self) -> int:
        return math.prod(self.data)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("data", self.data, self.dtype, through="pixels", dequantizes=True),)

    def reference(self, data: np.ndarray) -> Any:
        return getattr(data, {"avg": "mean"}.get(self.kind, self.kind))((2, 3), keepdims=True)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        return cls(draw.image(draw.one(*CHANNELS)), draw.one("avg", "max", "sum"))


@dataclass(frozen=True)
class Softmax(Workload):
    """Softmax along one axis. `packed` keeps 4-D data as NCHW16c."""

    operator = "softmax"
    applies_softmax = True
    _open = {"data": None}
    data: Shape
    axis: int = -1
    packed: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._one_of("packed", (False, True))
        self._numbers("data", 4 if self.packed else None)
        self._one_of("axis", range(-len(self.data), len(self.data)))
        self._one_of("dtype", FLOATS)
        object.__setattr__(self, "axis", self.axis % len(self.data))

    @property
    def flops(self) -> int:
        return 5 * math.prod(self.data)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("data", self.data, self.dtype, dequantizes=True),)

    def for_layout(self, packed: bool) -> Workload:
        return dataclasses.replace(self, packed=self.packed or packed)

    def reference(self, data: np.ndarray) -> Any:
        powers = np.exp(data - data.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        shape, packed = draw.tensor()
        return cls(shape, draw.between(0, len(shape) - 1), packed)
