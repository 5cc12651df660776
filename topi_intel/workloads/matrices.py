"""Products of matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .base import BYTES, FLOATS, Shape, Workload


@dataclass(frozen=True)
class _Matrices(Workload):
    data: Shape
    weight: Shape
    dtype: str = "float32"

    @property
    def inputs(self) -> dict[str, Shape]:
        return {"data": self.data, "weight": self.weight}

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.data[-1]


@dataclass(frozen=True)
class Dense(_Matrices):
    """`data @ weight.T`, for data (rows, inputs) and weight (outputs, inputs). The weights are packed."""

    operator = "dense"
    asymmetric: bool = False
    """Whether int8 weights have a zero point for each output. Those are a third input."""

    @property
    def inputs(self) -> dict[str, Shape]:
        return super().inputs | ({"weight_zero_point": self.weight[:1]} if self.asymmetric else {})

    def __post_init__(self) -> None:
        self._numbers("data", 2)
        self._numbers("weight", 2)
        self._one_of("dtype", FLOATS + BYTES)
        self._check_asymmetric(self.asymmetric)
        self._require(self.data[1] == self.weight[1], f"data {self.data} and weight {self.weight} differ in length")

    @property
    def output(self) -> Shape:
        return (self.data[0], self.weight[0])


@dataclass(frozen=True)
class Matmul(_Matrices):
    """`data @ weight`, with leading axes that broadcast as in numpy. Both are read where they lie."""

    operator = "matmul"

    def __post_init__(self) -> None:
        self._numbers("data", None)
        self._numbers("weight", None)
        self._one_of("dtype", FLOATS)
        fits = min(len(self.data), len(self.weight)) >= 2 and self.data[-1] == self.weight[-2]
        batches = zip(self.data[-3::-1], self.weight[-3::-1], strict=False)
        fits = fits and all(a == b or 1 in (a, b) for a, b in batches)
        self._require(fits, f"cannot multiply {self.data} by {self.weight}")

    @property
    def output(self) -> Shape:
        return (*np.broadcast_shapes(self.data[:-2], self.weight[:-2]), self.data[-2], self.weight[-1])
