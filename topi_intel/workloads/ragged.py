"""Moves between padded and unpadded rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .base import FLOATS, INTEGERS, Shape, Sizes, Slot, Workload
from .draws import Draw


@dataclass(frozen=True)
class Ragged(Workload):
    """Base of the moves between a padded batch, whose first two axes are `dims`, and `count` of its rows."""

    if TYPE_CHECKING:
        # Each is a field in one of the two classes, and may be a property in the other.
        def __getattr__(self, name: Literal["dims", "count", "index_dtype"]) -> Any: ...  # type: ignore[misc]

    def _ragged(self, least_rank: int) -> None:
        self._numbers("data", None, least=0)
        self._require(len(self.data) >= least_rank, f"data needs {least_rank} or more axes, not the shape {self.data}")
        self._one_of("dtype", (*FLOATS, *INTEGERS))
        self._one_of("index_dtype", ("int64", "int32"))
        self._require(self.rows < 2**31, f"{self.rows} padded rows are past what 32-bit indices reach")

    @property
    def slots(self) -> tuple[Slot, ...]:
        error = (
            f"an index of {type(self).__name__} is out of range; for the {' × '.join(map(str, self.dims))} "
            f"padded rows, give indices from 0 to {self.rows - 1}"
        )
        indices = Slot("indices", (self.count,), self.index_dtype, "index", bounds=(0, self.rows, error))
        return Slot("data", self.data, self.dtype), indices

    @property
    def rows(self) -> int:
        """Rows of the padded batch. Indices are below this."""
        return int(math.prod(self.dims))

    @property
    def width(self) -> int:
        """Elements in a row."""
        raise NotImplementedError

    @property
    def empty(self) -> bool:
        """Whether there is nothing to move."""
        return 0 in (self.rows, self.count, self.width)

    @property
    def flops(self) -> int:
        return 0


@dataclass(frozen=True)
class FlattenAndUnpad(Ragged):
    """From data (M1, M2, ...) to (count, ...): the rows that run-time indices name, of the first two axes as one."""

    operator = "flatten_and_unpad"
    data: Shape
    count: int
    dtype: str = "float32"
    index_dtype: str = "int64"

    def __post_init__(self) -> None:
        self._ragged(2)
        whole = isinstance(self.count, int | np.integer) and self.count >= 0
        self._require(whole, f"count must be a whole number of indices, not {self.count!r}")
        object.__setattr__(self, "count", int(self.count))
        self._require(self.rows > 0 or self.count == 0, f"every index is out of range for data {self.data}")

    @property
    def dims(self) -> Shape:
        return self.data[:2]

    @property
    def width(self) -> int:
        return math.prod(self.data[2:])

    @property
    def output(self) -> Shape:
        return (self.count, *self.data[2:])

    def reference(self, data: np.ndarray, indices: np.ndarray) -> Any:
        return data.reshape(self.rows, self.width)[indices].reshape(self.output)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        return cls((*draw.between(1, 5, 2), draw.one(3, 16, 37)), draw.between(1, 9))


@dataclass(frozen=True)
class PadAndUnflatten(Ragged):
    """From data (K, ...) to (*dims, ...): zero but for the rows that K run-time indices name. Repeats add up."""

    operator = "pad_and_unflatten"
    data: Shape
    dims: Sizes
    dtype: str = "float32"
    index_dtype: str = "int64"

    def __post_init__(self) -> None:
        self._numbers("dims", 2, least=0)
        self._ragged(1)
        self._require(self.rows > 0 or self.count == 0, f"every index is out of range for dims {self.dims}")

    @property
    def count(self) -> int:
        return self.data[0]

    @property
    def width(self) -> int:
        return math.prod(self.data[1:])

    @property
    def output(self) -> Shape:
        return (*self.dims, *self.data[1:])

    def reference(self, data: np.ndarray, indices: np.ndarray) -> Any:
        padded = np.zeros((self.rows, self.width), data.dtype)
        np.add.at(padded, indices, data.reshape(self.count, self.width))
        return padded.reshape(self.output)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        return cls((draw.between(1, 9), draw.one(3, 16, 37)), draw.between(1, 5, 2))
