"""Gives each value a place in a buffer, and reuses a buffer once its values are dead."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime.plan import VIEW_ALIGNMENT, View


@dataclass(eq=False)
class Value:
    """A tensor's bytes."""

    size: int
    content: np.ndarray | None = None
    pinned: bool = False
    """An input, output or constant, which has its buffer to itself."""
    within: tuple[Value, int] | None = None
    """The value that it is a part of, and its offset there."""

    def home(self) -> tuple[Value, int]:
        """The outermost value that holds this one, and the offset in it."""
        value, offset = self, 0
        while value.within is not None:
            value, start = value.within
            offset += start
        return value, offset


def join_in_place(parts: Sequence[Value], whole: Value) -> bool:
    """Let the producers of a concatenation's parts write straight into it, if they can."""
    offsets = np.cumsum([0, *(part.size for part in parts[:-1])])
    free = all(not part.pinned and part.within is None for part in parts) and len(set(parts)) == len(parts)
    if not free or any(offsets % VIEW_ALIGNMENT):
        return False
    for part, offset in zip(parts, offsets, strict=True):
        part.within = (whole, int(offset))
    return True


class Placement:
    """Buffers for the values that a sequence of launches use."""

    def __init__(self, launches: Sequence[Sequence[Value]]) -> None:
        self.sizes: list[int] = []
        self.constants: dict[int, np.ndarray] = {}
        self._buffers: dict[Value, int] = {}
        uses = [list(dict.fromkeys(value.home()[0] for value in values)) for values in launches]
        remaining = collections.Counter(home for homes in uses for home in homes)
        free: list[int] = []
        for homes in uses:
            for home in homes:
                self._assign(home, free)
            remaining.subtract(homes)
            free += [self._buffers[home] for home in homes if not remaining[home] and not home.pinned]

    def _assign(self, home: Value, free: list[int]) -> None:
        if home in self._buffers:
            return
        if free and not home.pinned:
            # The buffer freed last is the likeliest to be in the cache. If none is large enough, the largest grows.
            fitting = [buffer for buffer in free if self.sizes[buffer] >= home.size]
            buffer = fitting[-1] if fitting else max(free, key=self.sizes.__getitem__)
            free.remove(buffer)
            self.sizes[buffer] = max(self.sizes[buffer], home.size)
        else:
            buffer = len(self.sizes)
            self.sizes.append(home.size)
        self._buffers[home] = buffer
        if home.content is not None:
            self.constants[buffer] = home.content

    def view(self, value: Value) -> View:
        """Where a value lies."""
        home, offset = value.home()
        self._assign(home, [])
        return View(self._buffers[home], offset, value.size)
