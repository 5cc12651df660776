"""Kernels that test run-time indices against the bounds that a function declares."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tvm import tirx

from ..ir import bounds_of
from ..kernels.imperative import Array, Routine, statements
from ..kernels.operand import BLOCK
from ..lowering.launches import Launch, lower
from ..runtime.plan import IndexRange
from ..shapes.sizes import Need, is_open, smaller
from ..target import Family
from .memory import Value

_TURNS = 64
"""Indices that one lane tests."""


def _test(dtype: str) -> tirx.PrimFunc:
    """A scheduled function of indices, a flag and a range. It sets the flag if one of them is out of that range."""
    count, low, high = (tirx.Var(name, "int32") for name in ("count", "low", "high"))
    indices, flag = tirx.decl_buffer((count,), dtype, "indices"), tirx.decl_buffer((1,), "int32", "flag")

    def test(code: Routine, indices: Array, flag: Array) -> None:
        pieces = (count + _TURNS * BLOCK - 1) // (_TURNS * BLOCK)
        with code.threads(pieces, "blockIdx.x") as piece, code.threads(BLOCK, "threadIdx.x") as lane:
            with code.loop(tirx.min(_TURNS, (count + BLOCK - 1) // BLOCK), "turn") as turn:
                index = indices[tirx.min((piece * _TURNS + turn) * BLOCK + lane, count - 1)]
                signed = index.astype("int64")
                outside = index >= high.astype(dtype) if dtype == "uint64" else tirx.any(signed < low, signed >= high)
                with code.when(outside):
                    flag.value = 1

    return tirx.PrimFunc([indices, flag, low, high], statements(test, [indices, flag]))


class IndexChecks:
    """The tests of one plan. Indices are tested once against each range, however many calls read them."""

    def __init__(self, family: Family, inputs: Iterable[Value]) -> None:
        self.on_host: dict[Value, list[IndexRange]] = {value: [] for value in inputs}
        """The model's own inputs are tested before they are copied."""
        self.flags: list[tuple[Value, str]] = []
        """What each test sets, and what to tell the user then."""
        self.needs: list[Need] = []
        """A kernel wraps a wrong index into its table, which it cannot if that is empty."""
        self._kernel = functools.cache(lambda dtype: lower(_test(dtype), f"test_{dtype}_indices", family).launches[0])
        self._tested: set[tuple[Value, int, int]] = set()

    def before(self, func: tirx.PrimFunc, values: Sequence[Value]) -> Iterator[tuple[Launch, list[Value], list[int]]]:
        """The launches that must precede a call, each with its tensors and its sizes."""
        for bounds in bounds_of(func):
            indices, param = values[bounds.position], func.params[bounds.position]
            known = not indices.size or (indices.content is not None and bounds.hold_for(indices.content))
            if known or (indices, bounds.low, bounds.high) in self._tested:
                continue
            if is_open(bounds.high):
                self.needs.append(Need(bounds.high, smaller(indices.size, 1), None, bounds.message))
            self._tested.add((indices, bounds.low, bounds.high))
            if indices in self.on_host:
                self.on_host[indices].append(IndexRange(bounds.low, bounds.high, bounds.message))
                continue
            flag = Value(np.dtype(np.int32).itemsize, pinned=True)
            self.flags.append((flag, bounds.message))
            launch = self._kernel(str(param.dtype))
            sizes = [indices.size // np.dtype(str(param.dtype)).itemsize, bounds.low, bounds.high]
            yield launch, [(indices, flag)[slot] for slot in launch.args], sizes
