"""The one table of element types. Importing this loads no TVM."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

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


HALVES = ("float16", "bfloat16")
FLOATS = ("float32", *HALVES)
"""Those that templates take. OpenCL has no bfloat16, so it is stored as its bits and computed in float32."""
FLOAT8S = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
"""No kernel holds these: their values are kept in float32."""
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
BYTES = ("int8", "uint8")
"""Types of the data of a quantised `Conv2d` or `Dense`. Its weights are int8 and its result is int32."""

_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127
DTYPES = {
    "bool": DType(8, "uchar", "int32", 0, 1),
    "float16": _float("float16", "half", "float32", "cl_khr_fp16"),
    "bfloat16": DType(16, "ushort", "float32", -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16),
    "float32": _float("float32", "float", "float32"),
    "float64": _float("float64", "double", "float64", "cl_khr_fp64"),
    **{name: _integer(name) for name in INTEGERS},
}


def teach_numpy(*names: object) -> None:
    """Let numpy know these types by name. `ml_dtypes` takes longer to import than a saved model takes to start."""
    if any(name in ("bfloat16", *FLOAT8S) for name in names):
        importlib.import_module("ml_dtypes")


def kind_of(dtype: Any) -> str:
    """numpy's `kind`, which is `f` for the floats of `ml_dtypes` too."""
    dtype = np.dtype(dtype)
    return "f" if dtype.kind == "V" and dtype.name in (*HALVES, *FLOAT8S) else str(dtype.kind)


def is_from_bfloat16(array: np.ndarray) -> bool:
    """Whether float32 weights were widened from bfloat16: they use its last bit, and none of those after it."""
    if array.dtype != np.float32:
        return False
    bits = array.view(np.uint32)
    if (bits.flat[:64] & 0xFFFF).any():  # Most weights are told by their first few.
        return False
    return int(np.bitwise_or.reduce(bits, axis=None)) & 0x1FFFF == 0x10000


def as_bits(array: np.ndarray) -> np.ndarray:
    """The same memory, in a type that Python's buffer protocol has."""
    return array if array.dtype.kind in "biuf" else array.view(f"u{array.itemsize}")
