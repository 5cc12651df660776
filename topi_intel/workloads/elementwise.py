"""Formulas whose elements are independent."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .base import FLOATS, INTEGERS, Shape, Workload
from .draws import Draw


@dataclass(frozen=True)
class Elementwise(Workload):
    """One independent formula an element, given as the epilogue. `packed` keeps 4-D data as NCHW16c."""

    operator = "elementwise"
    _open = {"data": None}
    data: Shape
    packed: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._one_of("packed", (False, True))
        self._numbers("data", 4 if self.packed else None)
        self._one_of("dtype", (*FLOATS, *INTEGERS, "bool"))

    @property
    def flops(self) -> int:
        return math.prod(self.data)

    def reference(self, data: np.ndarray) -> Any:
        return data

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        return cls(*draw.tensor())
