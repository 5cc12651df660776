"""Pools and softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .base import FLOATS, Shape, Sizes, Workload, span


@dataclass(frozen=True)
class Pool2d(Workload):
    """Max or average pooling, sized as in ONNX. The overhang of `ceil_mode` is never counted."""

    operator = "pool2d"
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
        self._require(min(self.output) >= 1, f"the kernel {self.kernel} leaves no output from data {self.data}")

    def _windows(self, axis: int) -> int:
        size, stride = self.data[2 + axis], self.stride[axis]
        room = size + sum(self.padding[axis::2]) - span(self.kernel[axis], self.dilation[axis])
        if not self.ceil_mode:
            return int(room // stride + 1)
        count = -(-room // stride) + 1
        return int(count - ((count - 1) * stride >= size + self.padding[axis]))

    @property
    def output(self) -> Shape:
        return (*self.data[:2], self._windows(0), self._windows(1))

    @property
    def flops(self) -> int:
        return math.prod((*self.output, *self.kernel))


@dataclass(frozen=True)
class GlobalPool(Workload):
    """The average, maximum or sum of each channel's image."""

    operator = "global_pool"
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


@dataclass(frozen=True)
class Softmax(Workload):
    """Softmax along one axis. `packed` keeps 4-D data as NCHW16c."""

    operator = "softmax"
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
