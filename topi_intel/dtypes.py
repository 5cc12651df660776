"""The one table of element types. Importing this loads no TVM."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DType:
    """What kernels, plans and ports need to know of a type."""

    bits: int
    storage: str
    """The OpenCL type that holds it in memory."""
    accumulator: str
    """The type that a long sum of it is kept in."""
    lowest: float
    highest: float
    """Its finite range."""
    extension: str = ""
    """What a device needs to compute with it."""

    @property
    def size(self) -> int:
        """Bytes."""
        return self.bits // 8


def _float(name: str, storage: str, accumulator: str, extension: str = "") -> DType:
    limits = np.finfo(name)
    return DType(limits.bits, storage, accumulator, float(limits.min), float(limits.max), extension)


def _integer(name: str) -> DType:
    limits = np.iinfo(name)
    storage = "u" * (limits.min == 0) + {8: "char", 16: "short", 32: "int", 64: "long"}[limits.bits]
    return DType(limits.bits, storage, name if limits.bits >= 32 else "int32", limits.min, limits.max)


FLOATS = ("float32", "float16")
"""Those that templates compute in."""
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
BYTES = ("int8", "uint8")
"""Types of the data of a quantised `Conv2d` or `Dense`. Its weights are int8 and its result is int32."""

DTYPES = {
    "bool": DType(8, "uchar", "int32", 0, 1),
    "float16": _float("float16", "half", "float32", "cl_khr_fp16"),
    "float32": _float("float32", "float", "float32"),
    "float64": _float("float64", "double", "float64", "cl_khr_fp64"),
    **{name: _integer(name) for name in INTEGERS},
}
