"""Products of matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .base import BYTES, FLOATS, Shape, Slot, Workload, centred, product_slots
from .draws import Draw


@dataclass(frozen=True)
class _Matrices(Workload):
    data: Shape
    weight: Shape
    dtype: str = "float32"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.data[-1]


@dataclass(frozen=True)
class Dense(_Matrices):
    """`data @ weight.T`, for data (rows, inputs) and weight (outputs, inputs). The weights are packed."""

    operator = "dense"
    _unwritten = ("asymmetric",)
    asymmetric: bool = False
    """Whether int8 weights have a zero point for each output. Those are a third input."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return product_slots(self, "moves", self.asymmetric)

    @property
    def output_dtype(self) -> str:
        return "int32" if self.dtype in BYTES else self.dtype

    def __post_init__(self) -> None:
        self._numbers("data", 2)
        self._numbers("weight", 2)
        self._one_of("dtype", FLOATS + BYTES)
        self._check_asymmetric(self.asymmetric)
        self._require(self.data[1] == self.weight[1], f"data {self.data} and weight {self.weight} differ in length")

    @property
    def output(self) -> Shape:
        return (self.data[0], self.weight[0])

    def reference(self, data: np.ndarray, weight: np.ndarray, weight_zero_point: np.ndarray | None = None) -> Any:
        return data @ centred(weight, weight_zero_point).T

    @classmethod
    def examples(cls, draw: Draw) -> Dense:
        inputs = draw.one(1, 7, 16, 50, 128)
        return cls((draw.one(1, 3, 20), inputs), (draw.one(1, 10, 32, 70), inputs))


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

    @property
    def slots(self) -> tuple[Slot, ...]:
        # Through a transposition, the second matrix would lose its block reads.
        data = Slot("data", self.data, self.dtype, through="moves", narrows=True)
        return data, Slot("weight", self.weight, self.dtype, narrows=True)

    def reference(self, data: np.ndarray, weight: np.ndarray) -> Any:
        return data @ weight

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        dense, (left, right) = Dense.examples(draw), draw.one(((), ()), ((2,), (2,)), ((2, 1), (3,)), ((), (2,)))
        return cls((*left, *dense.data), (*right, *dense.weight[::-1]))
