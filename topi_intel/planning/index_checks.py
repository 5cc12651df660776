"""Kernels that test run-time indices against the bounds that a function declares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tvm import ir, tirx

from ..compute.operand import BLOCK, ceil_div
from ..ir import Bounds, bounds_of
from ..lowering.launches import Launch, lower
from ..runtime.plan import IndexRange
from ..target import Family
from .memory import Value

_TURNS = 64
"""Indices that one lane tests."""


def _test(count: int, dtype: str, bounds: Bounds) -> tirx.PrimFunc:
    """A scheduled function of the indices and a flag, which it sets if one of them is out of range."""
    indices = tirx.decl_buffer((count,), dtype, "indices")
    flag = tirx.decl_buffer((1,), "int32", "flag")
    piece, turn, lane = (tirx.Var(name, "int32") for name in ("piece", "turn", "lane"))
    index = indices[tirx.min((piece * _TURNS + turn) * BLOCK + lane, count - 1)]
    limits = np.iinfo(dtype)  # A bound may lie past what the indices' own type holds.
    index = index if limits.min <= bounds.low and bounds.high <= limits.max else index.astype("int64")
    low, high = (tirx.const(bound, index.ty.dtype) for bound in (bounds.low, bounds.high))
    body = tirx.IfThenElse(tirx.any(index < low, index >= high), tirx.BufferStore(flag, 1, [0]), None)
    body = tirx.For(turn, 0, min(_TURNS, ceil_div(count, BLOCK)), tirx.ForKind.SERIAL, body)
    for var, extent, tag in ((lane, BLOCK, "threadIdx.x"), (piece, ceil_div(count, _TURNS * BLOCK), "blockIdx.x")):
        thread = tirx.IterVar(ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(thread, "thread_extent", extent, body)
    return tirx.PrimFunc([indices, flag], body)


class IndexChecks:
    """The tests of one plan. Indices are tested once against each range, however many calls read them."""

    def __init__(self, family: Family, inputs: Iterable[Value]) -> None:
        self.on_host: dict[Value, list[IndexRange]] = {value: [] for value in inputs}
        """The model's own inputs are tested before they are copied."""
        self.flags: list[tuple[Value, str]] = []
        """What each test sets, and what to tell the user then."""
        self._family = family
        self._tested: set[tuple[Value, int, int]] = set()

    def before(self, func: tirx.PrimFunc, values: Sequence[Value]) -> Iterator[tuple[Launch, list[Value]]]:
        """The launches that must precede a call, each with its arguments."""
        for bounds in bounds_of(func):
            indices, param = values[bounds.position], func.params[bounds.position]
            known = not indices.size or (indices.content is not None and bounds.hold_for(indices.content))
            if known or (indices, bounds.low, bounds.high) in self._tested:
                continue
            self._tested.add((indices, bounds.low, bounds.high))
            if indices in self.on_host:
                self.on_host[indices].append(IndexRange(bounds.low, bounds.high, bounds.message))
                continue
            flag = Value(np.dtype(np.int32).itemsize, pinned=True)
            self.flags.append((flag, bounds.message))
            count, dtype = math.prod(map(int, param.shape)), str(param.dtype)
            start = f"_from_{bounds.low}" if bounds.low else ""
            name = f"test_{dtype}x{count}{start}_below_{bounds.high}".replace("-", "minus")
            (launch,) = lower(_test(count, dtype, bounds), name, self._family).launches
            yield launch, [(indices, flag)[slot] for slot in launch.args]
