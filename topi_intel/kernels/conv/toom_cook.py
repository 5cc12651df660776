"""The matrices of Winograd's algorithm in one dimension, from evaluating polynomials at some points and infinity."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ..operand import Expr

SIZES = (2, 4)
"""Outputs from one patch."""

# By their count. Points whose magnitudes straddle 1 keep the transforms well scaled: the five give a quarter of the
# rounding error of the usual 0, ±1, ±2, and are exact in binary.
_POINTS = {
    2: (0, 1),
    3: (0, 1, -1),
    4: (0, 1, -1, 0.5),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (1, -1, 0.5, -0.5, 2, -2),
}


def _combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    """A dot product without its zeros and ones, with the ones first so that the rest become multiply-adds."""
    terms = sorted(((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (v if c == 1 else v * tirx.const(float(c), v.ty.dtype) for c, v in terms))


@dataclass(frozen=True)
class Transforms:
    """outputs = back @ ((weights @ g) * (data @ d)). Positions past the last row of `weights` take that row."""

    data: np.ndarray
    weights: np.ndarray
    back: np.ndarray
    paired: bool
    """Whether the points other than zero and infinity are pairs ±p."""

    @property
    def span(self) -> int:
        """Inputs in a patch, and multiplications for them."""
        return len(self.data)

    @property
    def _unpaired(self) -> int:
        """The points ahead of the pairs: zero, or none."""
        return 1 - self.span % 2

    def forwards(self, values: Sequence[Expr]) -> list[Expr]:
        """The data transform. The rows of ±p share their even and their odd terms."""
        if not self.paired:
            return [_combine(row, values) for row in self.data]
        rows = [_combine(row, values) for row in self.data[: self._unpaired]]
        for row in self.data[self._unpaired : -1 : 2]:
            even, odd = _combine(row[0::2], values[0::2]), _combine(row[1::2], values[1::2])
            rows += [even + odd, even - odd if self._unpaired else odd - even]
        return [*rows, _combine(self.data[-1], values)]

    def backwards(self, values: Sequence[Expr]) -> list[Expr]:
        """The output transform. Even rows need only the sums over ±p, and odd rows the differences."""
        if not self.paired:
            return [_combine(row, values) for row in self.back]
        rows, first = [], self._unpaired
        for power, row in enumerate(self.back):
            both = zip(values[first:-1:2], values[first + 1 : -1 : 2], strict=True)
            terms = [*values[:first], *(a - b if power % 2 else a + b for a, b in both), values[-1]]
            rows.append(_combine([*row[:first], *row[first:-1:2], row[-1]], terms))
        return rows


@functools.cache
def transforms(size: int, taps: int, stride: int = 1) -> Transforms:
    """F(size, taps). Three taps at stride 2 are F(size, 2) on the even inputs, and a plain product on the odd ones."""
    if stride == 2:
        even = transforms(size, 2)
        data, weights = np.zeros((2 * size + 1,) * 2), np.zeros((size + 2, 3))
        data[: size + 1, 0::2], data[size + 1 :, 1::2] = even.data, np.eye(size)
        weights[:-1, 0::2], weights[-1, 1] = even.weights, 1
        return Transforms(data, weights, np.hstack([even.back, np.eye(size)]), paired=False)
    points = np.array(_POINTS[size + taps - 2], float)
    others = [np.delete(points, index) for index in range(len(points))]

    def evaluation(degree: int) -> np.ndarray:
        return np.vstack([np.vander(points, degree, increasing=True), np.eye(degree)[-1]])

    data = np.array([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return Transforms(
        data, evaluation(taps) / np.array(scales)[:, None], evaluation(size).T, set(points) == set(-points)
    )
