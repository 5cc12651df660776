"""Picks the next token from its logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from ..errors import Error


def is_count(value: Any, least: int) -> bool:
    """Whether a value is a whole number, `least` or more."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real)


class Sampler:
    """The likeliest token at a temperature of zero; else a draw among the `top_k`, and among those the `top_p`."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not (_is_real(temperature) and 0 <= temperature < math.inf):
            raise Error(f"temperature must be a number, 0 or more, not {temperature!r}")
        if top_k is not None and not is_count(top_k, 1):
            raise Error(f"top_k must be a whole number, 1 or more, not {top_k!r}")
        if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not is_count(seed, 0):
            raise Error(f"seed must be a whole number, 0 or more, not {seed!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not np.isfinite(logits[best]):
            raise Error(f'the model gave a logit of {logits[best]}; if it runs in float16, try precision "float32"')
        if self._temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.argpartition(-logits, self._top_k - 1)[: self._top_k]
        if self._top_p is not None:
            tokens = tokens[np.argsort(-logits[tokens])]
        with np.errstate(over="ignore"):
            totals = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature).cumsum()
        if self._top_p is not None:
            totals = totals[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
