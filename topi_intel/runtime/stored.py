"""A saved model's weights, left in its file until they are needed."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import Error

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Member:
    """An array in an archive."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class StoredConstants(Mapping[int, np.ndarray]):
    """Arrays that are read at each use, from a file that stays open.

    A mapping of memory would crash the process if the file were cut short, and would not notice other bytes in it.
    """

    def __init__(self, archive: zipfile.ZipFile, members: Mapping[int, Member], name: str) -> None:
        self._archive, self._members, self._name = archive, members, name

    def pieces(self, index: int) -> Iterator[bytes]:
        """An array's bytes, a little at a time."""
        name = self._members[index].name
        try:
            with self._archive.open(name) as member:  # It checks the CRC at the end.
                while piece := member.read(_PIECE_BYTES):
                    yield piece
        except Exception as error:  # zipfile raises nearly every kind of error on damaged bytes.
            raise Error(f"{self._name} has changed, or cannot be read, since it was loaded; load it again") from error

    def __getitem__(self, index: int) -> np.ndarray:
        member = self._members[index]
        return np.frombuffer(b"".join(self.pieces(index)), member.dtype).reshape(member.shape)

    def __contains__(self, index: object) -> bool:
        return index in self._members

    def __iter__(self) -> Iterator[int]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def pieces_of(constants: Mapping[int, np.ndarray], index: int) -> Iterator[np.ndarray]:
    """A constant as consecutive arrays, which together take no more memory than it takes now."""
    if isinstance(constants, StoredConstants):
        return (np.frombuffer(piece, np.uint8) for piece in constants.pieces(index))
    return iter([np.ascontiguousarray(constants[index])])


class ConstantPool:
    """Finds the arrays that have equal contents, so that they are stored once."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._alike: dict[tuple[int, bytes], list[int]] = {}

    def index(self, array: np.ndarray) -> int:
        """Of the first array with these bytes."""
        raw = _bytes_of(array)
        alike = self._alike.setdefault((raw.size, raw[:: max(1, raw.size // 256) | 1].tobytes()), [])
        for index in alike:
            if np.array_equal(_bytes_of(self.arrays[index]), raw):
                return index
        alike.append(len(self.arrays))
        self.arrays.append(array)
        return alike[-1]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
