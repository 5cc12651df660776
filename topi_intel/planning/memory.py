"""Gives each value a place in a buffer, and reuses a buffer once its values are dead."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime.plan import VIEW_ALIGNMENT, View
from ..shapes.sizes import greatest, rebuilt
from ..workloads.base import TYPICAL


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
    offsets = [0, *itertools.accumulate(part.size for part in parts[:-1])]
    free = all(not part.pinned and part.within is None for part in parts) and len(set(parts)) == len(parts)
    if not free or any(offset % VIEW_ALIGNMENT for offset in offsets):
        return False
    for part, offset in zip(parts, offsets, strict=True):
        part.within = (whole, offset)
    return True


def cut_in_place(part: Value, whole: Value, offset: int) -> bool:
    """Let the readers of a slice read it where it lies, if they can."""
    if part.pinned or part.within is not None or whole.home()[0].pinned or offset % VIEW_ALIGNMENT:
        return False
    part.within = (whole, offset)
    return True


def overwrite_in_place(calls: Sequence[Sequence[Value]], offers: Mapping[int, Value]) -> None:
    """Let calls store their last value over an operand that they offer, by their index, where that is its last use."""
    last = {value.home()[0]: index for index, values in enumerate(calls) for value in values}
    for index, operand in offers.items():
        result, homes = calls[index][-1], [value.home()[0] for value in calls[index]]
        dead = last.get(operand) == index and homes.count(operand) == 1
        if dead and not operand.pinned and not result.home()[0].pinned and operand.size == result.size:
            operand.within = (result, 0)


class Placement:
    """Buffers for the values that a sequence of launches use."""

    def __init__(self, launches: Sequence[Sequence[Value]]) -> None:
        self._held: list[dict[int, None]] = []
        self._typical: list[int] = []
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

    @property
    def sizes(self) -> list[int]:
        """Each buffer's, in bytes."""
        return [greatest(held) for held in self._held]

    def _assign(self, home: Value, free: list[int]) -> None:
        if home in self._buffers:
            return
        typical = rebuilt(home.size, lambda _: TYPICAL)
        if free and not home.pinned:
            # The buffer freed last is the likeliest to be in the cache. If none is large enough, the largest grows.
            fitting = [buffer for buffer in free if self._typical[buffer] >= typical]
            buffer = fitting[-1] if fitting else max(free, key=self._typical.__getitem__)
            free.remove(buffer)
            self._typical[buffer] = max(self._typical[buffer], typical)
            self._held[buffer][home.size] = None
        else:
            buffer = len(self._held)
            self._typical.append(typical)
            self._held.append({home.size: None})
        self._buffers[home] = buffer
        if home.content is not None:
            self.constants[buffer] = home.content

    def view(self, value: Value) -> View:
        """Where a value lies."""
        home, offset = value.home()
        self._assign(home, [])
        return View(self._buffers[home], offset, value.size)
