"""Seeded draws of the shapes and attributes that a workload's `examples` are made of."""

from __future__ import annotations

from typing import Any

import numpy as np

CHANNELS = (5, 8, 16, 17, 24, 32, 40, 48, 64)
"""Below a block, whole blocks, and blocks with a tail."""


class Draw:
    """A source of small random values."""

    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def one(self, *options: Any) -> Any:
        """One of the options."""
        return options[self.rng.integers(len(options))]

    def between(self, low: int, high: int, count: int | None = None) -> Any:
        """A whole number from `low` to `high`, or a tuple of `count` of them."""
        values: Any = self.rng.integers(low, high + 1, count)
        return int(values) if count is None else tuple(map(int, values))

    def image(self, channels: int) -> tuple[int, ...]:
        """An NCHW shape."""
        return (self.one(1, 1, 2), channels, self.between(1, 12), self.between(1, 19))

    def window(self) -> dict[str, Any]:
        """A stride, a dilation and a padding."""
        padding = self.one(0, 1, self.between(0, 3, 4))
        stride, dilation = self.one(1, 2, self.between(1, 3, 2)), self.one(1, 1, self.between(1, 3, 2))
        return dict(stride=stride, dilation=dilation, padding=padding)

    def tensor(self) -> tuple[tuple[int, ...], bool]:
        """A shape, and whether it is packed."""
        plain = tuple(self.one(1, 3, 16, 37) for _ in range(self.between(1, 3)))
        return (self.image(self.one(*CHANNELS)), True) if self.one(False, True) else (plain, False)
