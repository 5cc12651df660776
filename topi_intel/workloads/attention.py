"""Scaled dot-product attention."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..shapes.sizes import is_open
from .base import FLOATS, Shape, Slot, Workload
from .draws import Draw


@dataclass(frozen=True)
class Attention(Workload):
    """`softmax(where(mask, scale * query @ key.T, fill) + bias) @ value`, as (batch, queries, heads, depth).

    Query, key and value are (batch, heads, length, depth). Neighbouring query heads may share a key head.
    """

    operator = "attention"
    applies_softmax = True
    _open = dict.fromkeys(("query", "key", "value"), (0, 2)) | dict.fromkeys(("bias", "mask"), (0, 2, 3))
    _unwritten = ("softcap", "sink", "zeros_if_unseen")
    query: Shape
    key: Shape
    value: Shape
    scale: float = 1.0
    causal: int | None = None
    """If given, query i sees only the keys up to i + `causal`."""
    bias: Shape = ()
    """If given, the shape of a float32 input that broadcasts to (batch, heads, keys, queries)."""
    mask: Shape = ()
    """Likewise, of a bool input."""
    fill: float | None = None
    """The score where the mask is false; by default minus infinity."""
    keeps_zeros: bool = False
    """Whether a query whose softmax is NaN, as where it sees no key, gives zeros."""
    dtype: str = "float32"
    softcap: float = 0.0
    """If positive, the scaled scores become `softcap * tanh(scores / softcap)` before they are masked."""
    sink: bool = False
    """Whether a float32 input gives each head one more score, which joins the softmax and has no value."""
    zeros_if_unseen: bool = False
    """Whether a query that sees no key gives zeros. Unlike with `keeps_zeros`, a NaN in the scores stays one."""

    def __post_init__(self) -> None:
        for field in ("query", "key", "value", "bias", "mask"):
            self._numbers(field, 0 if field in ("bias", "mask") and not len(getattr(self, field)) else 4)
        self._finite("scale", "softcap", *["fill"] * (self.fill is not None))
        for field in ("keeps_zeros", "sink", "zeros_if_unseen"):
            self._one_of(field, (False, True))
        self._one_of("dtype", FLOATS)
        whole = self.causal is None or type(self.causal) is int or is_open(self.causal)
        self._require(whole, f"causal must be an int, not {self.causal!r}")
        batch, heads, queries, depth = self.query
        fits = self.key[::3] == (batch, depth) and heads % self.key[1] == 0 and self.key[:3] == self.value[:3]
        self._require(fits, f"query {self.query}, key {self.key} and value {self.value} do not fit together")
        scores = (batch, heads, self.key[2], queries)
        for shape in (self.bias, self.mask):
            fits = all(own in (1, size) for own, size in zip(shape, scores, strict=False))
            self._require(fits, f"{shape} does not broadcast to (batch, heads, keys, queries), {scores}")

    @property
    def slots(self) -> tuple[Slot, ...]:
        names = ("query", "key", "value")
        slots = [Slot(name, getattr(self, name), self.dtype, through="moves", narrows=True) for name in names]
        slots += [Slot("bias", self.bias, "float32", "parameter", "formulas")] * bool(self.bias)
        slots += [Slot("mask", self.mask, "bool", "parameter", "formulas")] * bool(self.mask)
        return (*slots, *[Slot("sink", self.query[1:2], "float32", "parameter", "formulas")] * self.sink)

    @property
    def output(self) -> Shape:
        return (self.query[0], self.query[2], self.query[1], self.value[3])

    @property
    def varying_rows(self) -> int:
        """Where the queries are also the keys, few of them are little work for any config."""
        return 1 if self.query[2] == self.key[2] else self.query[2]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.query[:3]) * self.key[2] * (self.query[3] + self.value[3])

    def reference(
        self, query: np.ndarray, key: np.ndarray, value: np.ndarray, bias: Any = 0, mask: Any = True, sink: Any = None
    ) -> np.ndarray:
        key, value = (np.repeat(each, self.query[1] // self.key[1], 1) for each in (key, value))
        scores = key @ query.mT * self.scale
        scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap > 0 else scores
        scores = np.where(mask, scores, -np.inf if self.fill is None else self.fill) + bias
        if self.causal is not None:
            scores = np.where(np.tri(self.query[2], self.key[2], self.causal, bool).T, scores, -np.inf)
        sink = -np.inf if sink is None else sink[:, None, None]
        maximum = np.maximum(scores.max(2, keepdims=True), sink)
        with np.errstate(invalid="ignore"):
            exponentials = np.exp(scores - maximum)
            probabilities = exponentials / (exponentials.sum(2, keepdims=True) + np.exp(sink - maximum))
        zeros = (self.keeps_zeros & np.isnan(probabilities)) | (self.zeros_if_unseen & (maximum == -np.inf))
        return (np.where(zeros, 0, probabilities).mT @ value).transpose(0, 2, 1, 3)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        batch, heads, group = draw.between(1, 2), draw.between(1, 2), draw.one(1, 1, 3)
        queries, keys = draw.one(1, 5, 16, 37, 64), draw.one(1, 9, 32, 70, 300)
        depth, columns = draw.one((3, 5), (16, 16), (32, 40), (40, 64))

        def broadcast() -> Shape:
            return draw.one((), tuple(draw.one(1, size) for size in (batch, heads * group, keys, queries)))

        shapes = (batch, heads * group, queries, depth), (batch, heads, keys, depth), (batch, heads, keys, columns)
        causal, fill = draw.one(None, None, 0, keys - queries), draw.one(None, -2.0)
        attention = cls(*shapes, depth**-0.5, causal, broadcast(), broadcast(), fill, keeps_zeros=True)
        others = dict(softcap=draw.one(0.0, 1.5), sink=draw.one(False, True), keeps_zeros=False, zeros_if_unseen=True)
        return draw.one(attention, dataclasses.replace(attention, **others))  # type: ignore[arg-type]
