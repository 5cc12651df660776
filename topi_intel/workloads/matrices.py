"""Products of matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..shapes.sizes import Need, broadcast_shape
from .base import BYTES, FLOATS, Shape, Slot, Workload, centred, product_slots
from .draws import Draw


@dataclass(frozen=True)
class _Matrices(Workload):
    _open: ClassVar[Mapping[str, tuple[int, ...] | None]] = {"data": (0,)}
    data: Shape
    weight: Shape
    dtype: str = "float32"

    @property
    def varying_rows(self) -> int:
        return self.data[-2]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.data[-1]


GATE_ROWS = 16
"""The weights of a `gated` layer take turns in so many rows."""


def gated_weights(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two layers' arrays, with a row for each output, as those of one `gated` layer."""
    turns = np.stack([each.reshape(-1, GATE_ROWS, each.shape[1]) for each in (first, second)], axis=1)
    return turns.reshape(-1, first.shape[1])


@dataclass(frozen=True)
class _Layer(_Matrices):
    """A product with packed weights. If `gated`, it is two of the same data, whose results are multiplied.

    In a network, they may meet in any formula.
    """

    gated: bool = field(default=False, kw_only=True)

    def _check_matrices(self) -> None:
        self._numbers("data", 2)
        self._numbers("weight", 2)
        self._one_of("gated", (False, True))
        self._require(self.data[1] == self.weight[1], f"data {self.data} and weight {self.weight} differ in length")
        whole = self.dtype in FLOATS and self.weight[0] % (2 * GATE_ROWS) == 0
        self._require(whole or not self.gated, f"gated needs floats, and weights of a multiple of {2 * GATE_ROWS} rows")

    @property
    def output(self) -> Shape:
        return (self.data[0], self.weight[0] // (1 + self.gated))

    @property
    def flops(self) -> int:
        return 2 * self.data[0] * math.prod(self.weight)

    def _product(self, data: np.ndarray, weight: np.ndarray) -> Any:
        sums = data @ weight.T
        return sums.reshape(len(sums), -1, 2, GATE_ROWS).prod(axis=2).reshape(self.output) if self.gated else sums


@dataclass(frozen=True)
class Dense(_Layer):
    """`data @ weight.T`, for data (rows, inputs) and weight (outputs, inputs). The weights are packed."""

    operator = "dense"
    _unwritten = ("asymmetric", "gated")
    asymmetric: bool = False
    """Whether int8 weights have a zero point for each output. Those are a third input."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return product_slots(self, "moves", self.asymmetric)

    @property
    def output_dtype(self) -> str:
        return "int32" if self.dtype in BYTES else self.dtype

    def __post_init__(self) -> None:
        self._one_of("dtype", FLOATS + BYTES)
        self._check_matrices()
        self._check_asymmetric(self.asymmetric)

    def reference(self, data: np.ndarray, weight: np.ndarray, weight_zero_point: np.ndarray | None = None) -> Any:
        return self._product(data, centred(weight, weight_zero_point))

    @classmethod
    def examples(cls, draw: Draw) -> Dense:
        inputs = draw.one(1, 7, 16, 50, 128)
        return cls((draw.one(1, 3, 20), inputs), (draw.one(1, 10, 32, 70), inputs))


@dataclass(frozen=True)
class Matmul(_Matrices):
    """`data @ weight`, with leading axes that broadcast as in numpy. Both are read where they lie."""

    operator = "matmul"
    _open = {"data": None, "weight": None}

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
        return (*broadcast_shape(self.data[:-2], self.weight[:-2]), self.data[-2], self.weight[-1])

    @property
    def slots(self) -> tuple[Slot, ...]:
        # Through a transposition, the second matrix would lose its block reads.
        data = Slot("data", self.data, self.dtype, through="moves", narrows=True)
        return data, Slot("weight", self.weight, self.dtype, narrows=True)

    def needs(self) -> list[Need]:
        """A product over an empty axis is zero: its kernels then take no step."""
        return []

    def reference(self, data: np.ndarray, weight: np.ndarray) -> Any:
        return data @ weight

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        dense, (left, right) = Dense.examples(draw), draw.one(((), ()), ((2,), (2,)), ((2, 1), (3,)), ((), (2,)))
        return cls((*left, *dense.data), (*right, *dense.weight[::-1]))


@dataclass(frozen=True)
class NarrowDense(_Layer):
    """`Dense` on weights of few bits, which are `(number - zero point) * scale`, and widen only in registers.

    The input `words` holds each output's numbers, unsigned, the first in the lowest bits of an int32.
    """

    operator = "narrow_dense"
    _unwritten = ("gated",)
    bits: int = 4
    block: int = 32
    """Inputs that share a scale and a zero point: a multiple of 16, or all."""
    scale_dtype: str = "float32"
    zero_dtype: str = ""
    """That of the input `zero_points`. Without it, each is the middle of the range."""

    def __post_init__(self) -> None:
        self._one_of("dtype", FLOATS)
        self._check_matrices()
        self._one_of("bits", (2, 4, 8))
        self._one_of("scale_dtype", FLOATS)
        self._one_of("zero_dtype", ("", "uint8", *FLOATS))
        whole = type(self.block) is int and self.block > 0 and (self.block % 16 == 0 or self.block >= self.data[1])
        self._require(whole, f"block must be a multiple of 16, or hold all inputs, not {self.block!r}")

    @property
    def slots(self) -> tuple[Slot, ...]:
        outputs, inputs = self.weight
        blocks = (outputs, -(-inputs // self.block))
        return (
            Slot("data", self.data, self.dtype, through="moves", narrows=True),
            Slot("words", (outputs, -(-inputs // 16) * self.bits // 2), "int32", "weight"),
            Slot("scales", blocks, self.scale_dtype, "weight"),
            *[Slot("zero_points", blocks, self.zero_dtype, "weight")] * bool(self.zero_dtype),
        )

    def _sample(self, slot: Slot, rng: np.random.Generator) -> np.ndarray:
        if slot.name in ("words", "zero_points"):
            return rng.integers(2 ** (32 if slot.name == "words" else self.bits), size=slot.shape)
        return super()._sample(slot, rng) / (2**self.bits * math.sqrt(self.data[1]) if slot.name == "scales" else 1)

    def reference(self, data: np.ndarray, words: np.ndarray, scales: np.ndarray, zero_points: Any = None) -> Any:
        numbers = (words[..., None] >> np.arange(0, 32, self.bits)) % 2**self.bits
        numbers, block = numbers.reshape(len(words), -1)[:, : data.shape[1]], np.arange(data.shape[1]) // self.block
        zero = 2 ** (self.bits - 1) if zero_points is None else zero_points[:, block]
        return self._product(data, (numbers - zero) * scales[:, block])

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        dense, types = Dense.examples(draw), (draw.one(*FLOATS), draw.one("", "uint8", "float32"))
        return cls(dense.data, dense.weight, "float32", draw.one(2, 4, 4, 8), draw.one(16, 32, dense.data[1]), *types)
