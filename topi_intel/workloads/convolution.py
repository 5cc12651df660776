"""Convolutions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .base import BYTES, FLOATS, Shape, Sizes, Workload, span


@dataclass(frozen=True)
class _Convolution(Workload):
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
        self._one_of("dtype", FLOATS + BYTES if isinstance(self, Conv2d) else FLOATS)
        whole = isinstance(self.groups, int | np.integer) and self.groups >= 1
        self._require(whole, f"groups must be a whole number of at least 1, not {self.groups!r}")
        object.__setattr__(self, "groups", int(self.groups))
        self._require(self.weight[0] % self.groups == 0, f"{self.groups} groups do not divide weight {self.weight}")
        channels = self.group_inputs * self.groups
        self._require(channels == self.data[1], f"weight {self.weight} reads {channels} channels, data is {self.data}")
        self._require(min(self.output) >= 1, f"the kernel {self.kernel} leaves no output from data {self.data}")

    @property
    def inputs(self) -> dict[str, Shape]:
        return {"data": self.data, "weight": self.weight}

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
    def inputs(self) -> dict[str, Shape]:
        return super().inputs | ({"weight_zero_point": self.weight[:1]} if self.asymmetric else {})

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
