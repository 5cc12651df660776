"""Convolutions."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..shapes.sizes import Need, below
from .base import BYTES, FLOATS, IMAGE, Shape, Sizes, Slot, Workload, centred, product_slots, span, taps
from .draws import CHANNELS, Draw


@dataclass(frozen=True)
class _Convolution(Workload):
    _dtypes: ClassVar[tuple[str, ...]] = FLOATS
    _open = IMAGE
    data: Shape
    weight: Shape
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1
    groups: int = 1
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._window()
        self._numbers("weight", 4)
        self._one_of("dtype", self._dtypes)
        whole = isinstance(self.groups, int | np.integer) and self.groups >= 1
        self._require(whole, f"groups must be a whole number of at least 1, not {self.groups!r}")
        object.__setattr__(self, "groups", int(self.groups))
        self._require(self.weight[0] % self.groups == 0, f"{self.groups} groups do not divide weight {self.weight}")
        channels = self.group_inputs * self.groups
        self._require(channels == self.data[1], f"weight {self.weight} reads {channels} channels, data is {self.data}")
        fits = not any(below(size, 1) for size in self.output)
        self._require(fits, f"the kernel {self.kernel} leaves no output from data {self.data}")

    def needs(self) -> list[Need]:
        return self._window_needs()

    @property
    def slots(self) -> tuple[Slot, ...]:
        return product_slots(self, "pixels", asymmetric=False)

    @property
    def kernel(self) -> Shape:
        """Height and width of the weights."""
        return self.weight[2:]

    @property
    def group_inputs(self) -> int:
        """Input channels of one group."""
        return self.weight[1]

    @property
    def group_outputs(self) -> int:
        """Output channels of one group."""
        return self.output[1] // self.groups


@dataclass(frozen=True)
class Conv2d(_Convolution):
    """A 2-D convolution. `weight` is (outputs, inputs of a group, height, width)."""

    operator = "conv2d"
    _dtypes = FLOATS + BYTES
    _unwritten = ("pad_value", "asymmetric")
    pad_value: int = 0
    """What the padding of int8 or uint8 data holds: its zero point."""
    asymmetric: bool = False
    """Whether int8 weights have a zero point for each output channel. Those are a third input."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_asymmetric(self.asymmetric)
        values = {"int8": range(-128, 128), "uint8": range(256)}.get(self.dtype, range(1))
        held = f"from {values[0]} to {values[-1]}" if self.dtype in BYTES else "0"
        self._require(self.pad_value in values, f"pad_value must be {held} for {self.dtype}, not {self.pad_value!r}")
        object.__setattr__(self, "pad_value", int(self.pad_value) if any(self.padding) else 0)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return product_slots(self, "pixels", self.asymmetric)

    @property
    def output_dtype(self) -> str:
        return "int32" if self.dtype in BYTES else self.dtype

    @property
    def output(self) -> Shape:
        size = (
            (self.data[2 + i] + sum(self.padding[i::2]) - span(self.kernel[i], self.dilation[i])) // self.stride[i] + 1
            for i in range(2)
        )
        return (self.data[0], self.weight[0], *size)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * math.prod(self.weight[1:])

    def reference(self, data: np.ndarray, weight: np.ndarray, weight_zero_point: np.ndarray | None = None) -> Any:
        weight = centred(weight, weight_zero_point).reshape(self.groups, self.group_outputs, -1, *self.kernel)
        grouped = (data.shape[0], self.groups, self.group_inputs, -1)
        seen = taps(self, data.astype(np.float64), self.pad_value)
        total = sum(np.ascontiguousarray(weight[..., y, x]) @ inputs.reshape(grouped) for y, x, inputs in seen)
        return np.reshape(total, self.output)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        kind, window = draw.one("any", "any", "first", "3×3"), draw.window()
        if kind == "first":
            inputs = draw.between(1, 4)
            return cls(draw.image(inputs), (draw.one(*CHANNELS), inputs, *draw.between(1, 7, 2)), **window)
        if kind == "3×3":
            inputs = draw.one(16, 24, 64)
            taps, stride = draw.one((3, 1), (3, 1), (3, 2), (5, 1))
            return cls(draw.image(inputs), (draw.one(16, 35, 48), inputs, taps, taps), stride, window["padding"])
        groups, inputs, outputs, *kernel = _draw_weight(draw)
        return cls(draw.image(groups * inputs), (groups * outputs, inputs, *kernel), groups=groups, **window)


@dataclass(frozen=True)
class Conv2dTranspose(_Convolution):
    """A transposed 2-D convolution. `weight` is (inputs, outputs of a group, height, width)."""

    operator = "conv2d_transpose"
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        self._numbers("output_padding", 2, least=0, spread=True)
        super().__post_init__()

    @property
    def group_inputs(self) -> int:
        return self.weight[0] // self.groups

    @property
    def output(self) -> Shape:
        full = ((self.data[2 + i] - 1) * self.stride[i] + span(self.kernel[i], self.dilation[i]) for i in range(2))
        size = (extent - sum(self.padding[i::2]) + self.output_padding[i] for i, extent in enumerate(full))
        return (self.data[0], self.weight[1] * self.groups, *size)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.data) * math.prod(self.weight[1:])

    def reference(self, data: np.ndarray, weight: np.ndarray) -> Any:
        (batch, _, height, width), (top, left, bottom, right) = data.shape, self.padding
        full = np.zeros((*self.output[:2], self.output[2] + top + bottom, self.output[3] + left + right))
        weight = weight.reshape(self.groups, self.group_inputs, self.group_outputs, *self.kernel).swapaxes(1, 2)
        data = data.reshape(batch, self.groups, self.group_inputs, -1)
        for y, x in itertools.product(*map(range, self.kernel)):
            reached = full[:, :, y * self.dilation[0] :: self.stride[0], x * self.dilation[1] :: self.stride[1]]
            products = np.ascontiguousarray(weight[..., y, x]) @ data
            reached[:, :, :height, :width] += products.reshape(batch, -1, height, width)
        return full[:, :, top : top + self.output[2], left : left + self.output[3]]

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        groups, inputs, outputs, *kernel = _draw_weight(draw)
        data, weight = draw.image(groups * inputs), (groups * inputs, outputs, *kernel)
        return cls(data, weight, groups=groups, output_padding=draw.between(0, 1, 2), **draw.window())


def _draw_weight(draw: Draw) -> Shape:
    """Groups, one group's inputs and outputs, and a kernel."""
    depthwise, narrow = (draw.one(*CHANNELS), 1, draw.one(1, 1, 2)), (draw.between(2, 5), *draw.between(1, 9, 2))
    wide = (draw.between(2, 3), draw.one(3, 16, 20), draw.one(16, 32))
    whole = (1, draw.one(*CHANNELS), draw.one(1, *CHANNELS))
    return (*draw.one(depthwise, narrow, wide, whole, whole), *draw.one((1, 1), (3, 3), draw.between(1, 5, 2)))
