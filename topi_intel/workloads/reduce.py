"""Operators that reduce any axes of a tensor: reductions, and norms by the data's own statistics."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..shapes.sizes import Need
from .base import FLOATS, INTEGERS, Shape, Sizes, Slot, Workload
from .draws import Draw

REDUCTIONS = ("sum", "mean", "prod", "max", "min", "argmax", "argmin")
NORMS = ("layer", "rms", "l2", "l1")


@dataclass(frozen=True)
class _AlongAxes(Workload):
    """`packed` reads 4-D data as NCHW16c."""

    _open = {"data": None}
    data: Shape
    axes: Sizes = -1
    kind: str = "sum"
    packed: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._one_of("packed", (False, True))
        self._numbers("data", 4 if self.packed else None)
        self._numbers("axes", None, least=-len(self.data), spread=True)
        rank = len(self.data)
        self._require(0 < len(self.axes) and max(self.axes) < rank, f"{self.data} has no axes {self.axes}")
        object.__setattr__(self, "axes", tuple(sorted({axis % rank for axis in self.axes})))

    @property
    def count(self) -> int:
        """Elements that are reduced into one."""
        return math.prod(self.data[axis] for axis in self.axes)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("data", self.data, self.dtype, through="formulas", dequantizes=True),)

    def for_layout(self, packed: bool) -> Workload:
        return dataclasses.replace(self, packed=self.packed or packed)

    @classmethod
    def _drawn(cls, draw: Draw, kinds: tuple[str, ...], **fields: Any) -> Self:
        shape, packed = draw.tensor()
        axes, kind = draw.between(0, len(shape) - 1, draw.between(1, 3)), draw.one(*kinds)
        return cls(shape, axes[:1] if kind.startswith("arg") else axes, kind, packed, **fields)


@dataclass(frozen=True)
class Reduce(_AlongAxes):
    """The reduced axes stay, with size 1. `max` and `min` pass over NaN. An index is the first, and NaN wins it."""

    operator = "reduce"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of("kind", REDUCTIONS)
        self._one_of("dtype", FLOATS if self.kind == "mean" else FLOATS + INTEGERS)
        self._require(len(self.axes) == 1 or not self.finds, f"{self.kind} takes one axis, not {self.axes}")

    @property
    def finds(self) -> bool:
        """Whether the result is an index."""
        return self.kind.startswith("arg")

    @property
    def output(self) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.data))

    @property
    def output_dtype(self) -> str:
        return "int64" if self.finds else self.dtype

    @property
    def flops(self) -> int:
        return math.prod(self.data)

    def reference(self, data: np.ndarray) -> Any:
        if self.finds:
            return getattr(data, self.kind)(self.axes[0], keepdims=True)
        reduce = {"max": np.fmax.reduce, "min": np.fmin.reduce}.get(self.kind) or getattr(np, self.kind)
        return reduce(data, self.axes, keepdims=True).astype(data.dtype)

    def needs(self) -> list[Need]:
        """An empty axis gives the reduction's identity, or a mean of 0 as in ONNX Runtime, but no index."""
        return super().needs() if self.finds else []

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        return cls._drawn(draw, REDUCTIONS)


@dataclass(frozen=True)
class Norm(_AlongAxes):
    """The data over `max(size, floor)`. Its scale and shift are the epilogue's.

    The size is `sqrt(mean of squares + epsilon)` for `rms`, and for `layer`, which first takes the mean away;
    `sqrt(sum of squares + epsilon)` for `l2`; and `sum of magnitudes + epsilon` for `l1`.
    """

    operator = "norm"
    kind: str = "layer"
    epsilon: float = 1e-5
    floor: float = 0.0
    keeps_zeros: bool = False
    """Whether a size of zero gives zeros, rather than NaN."""
    groups: int = 1
    """Runs of channels, along axis 1, that each have their own statistics. The axes are then all but the first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of("kind", NORMS)
        self._one_of("dtype", FLOATS)
        self._one_of("keeps_zeros", (False, True))
        self._finite("epsilon", "floor")
        whole = type(self.groups) is int and self.groups > 1 and self.axes == tuple(range(1, len(self.data)))
        fits = self.groups == 1 or (whole and self.data[1] % self.groups == 0)
        self._require(fits, f"{self.groups!r} groups must divide the channels, and take all axes but the first")

    @property
    def count(self) -> int:
        return super().count // self.groups

    @property
    def varying_rows(self) -> int:
        """Few of them fill a GPU only if many threads share each."""
        return math.prod(self.data[:-1]) if self.movable_axes == (len(self.data) - 1,) else 1

    @property
    def movable_axes(self) -> tuple[int, ...]:
        """Its axes, if a pass may give it the data in another layout, with other `data` and `axes`."""
        return () if self.groups > 1 or self.packed else tuple(self.axes)

    @property
    def flops(self) -> int:
        return (6 if self.kind == "layer" else 3) * math.prod(self.data)

    def reference(self, data: np.ndarray) -> Any:
        x, axes = (data, self.axes) if self.groups == 1 else (data.reshape(len(data), self.groups, -1), 2)
        x = x - x.mean(axes, keepdims=True) if self.kind == "layer" else x
        size = (np.abs(x) if self.kind == "l1" else x * x).sum(axes, keepdims=True)
        size = size / (self.count if self.kind in ("layer", "rms") else 1) + self.epsilon
        size = np.maximum(size if self.kind == "l1" else np.sqrt(size), self.floor)
        with np.errstate(all="ignore"):
            return np.where(self.keeps_zeros & (size == 0), 0, x / size).reshape(self.data)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        norm = cls._drawn(draw, NORMS, epsilon=draw.one(1e-3, 0.5), floor=draw.one(0.0, 0.0, 1.0))
        if len(norm.data) < 3 or draw.one(False, True):
            return norm
        groups = draw.one(*(count for count in range(1, norm.data[1] + 1) if norm.data[1] % count == 0))
        return dataclasses.replace(norm, axes=range(1, len(norm.data)), groups=groups)


@dataclass(frozen=True)
class ByteRange(Workload):
    """The scale and the zero point with which uint8 covers the data and zero, as in ONNX's DynamicQuantizeLinear."""

    operator = "byte_range"
    _open = {"data": None}
    data: Shape
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._numbers("data", None)
        self._one_of("dtype", FLOATS[:1])

    @property
    def output(self) -> Shape:
        return (2,)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.data)

    def at_precision(self, precision: str) -> Workload:
        return self

    def reference(self, data: np.ndarray) -> Any:
        low, high = np.fmin.reduce(data, None, initial=0), np.fmax.reduce(data, None, initial=0)
        scale = (high - low) / 255 or 1.0
        return np.array([scale, np.rint(-low / scale)])

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        return cls(draw.tensor()[0])
