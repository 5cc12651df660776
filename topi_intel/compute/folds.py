"""Folds along any axes, by lanes and by the sub-groups of a work-group; and the reductions that are made of them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import te, tirx

from .. import sizes
from ..sizes import below, bounds, is_open
from ..workloads import Reduce
from .arithmetic import quotient
from .layout import OUTPUT, Finish
from .operand import BLOCK, Expr, Operand, Shape, ceil_div, let, reshaped, unravel
from .quantize import quantize

LONGEST_SUM = 512
"""Terms that a lane adds up one after another, before the sum moves on to a second one."""

Join = Callable[[Expr, Expr], Expr]
Known = Callable[[Expr, Expr, Expr], Expr]
"""A fold's result at `(place, part, lane)`."""


def larger(best: Expr, new: Expr) -> Expr:
    """NaN in `new` is passed over. OpenCL leaves `max` undefined for infinities."""
    return _chosen(best, new, operator.lt)


def smaller(best: Expr, new: Expr) -> Expr:
    """As `larger`."""
    return _chosen(best, new, operator.gt)


def _chosen(best: Expr, new: Expr, yields: Join) -> Expr:
    # Bound first: a read that stood in the branch would be repeated, by only some of the lanes.
    a, b = tirx.Var("best", best.ty), tirx.Var("candidate", new.ty)
    return tirx.Let(a, best, tirx.Let(b, new, tirx.Select(yields(a, b), b, a)))


def folded(join: Join, start: Expr, value: Expr, axis: Sequence[Expr]) -> Expr:
    """A TE reduction."""
    return te.comm_reducer(lambda a, b: join(a, b), lambda _: start)(value, axis=list(axis))


def tree(join: Join, values: Sequence[Expr]) -> Expr:
    """Joined in pairs, so that few steps wait for each other."""
    half = len(values) // 2
    return join(tree(join, values[:half]), tree(join, values[half:])) if half else values[0]


@dataclass(frozen=True)
class Sweep:
    """How a tensor is gone through. A work-group has one *place* among the kept axes, and *steps* along the others.

    Its sub-groups each take a *part* of the steps. Lanes lie along one axis, which may be of either kind.
    """

    plain: Shape
    plain_axes: Shape
    packed: bool = False
    split: int = 1

    @cached_property
    def _merged(self) -> list[tuple[bool, int]]:
        """Each axis, and whether it is folded. In plain data, neighbours of one kind are one axis."""
        axes = [(axis in self.plain_axes, size) for axis, size in enumerate(self.plain)]
        if self.packed:
            return axes
        runs = itertools.groupby((axis for axis in axes if axis[1] != 1), operator.itemgetter(0))
        return [(kind, math.prod(size for _, size in run)) for kind, run in runs] or [(False, 1)]

    @property
    def shape(self) -> Shape:
        return tuple(size for _, size in self._merged)

    @property
    def wide(self) -> int:
        """The lanes' axis: that of neighbours in memory, unless it would leave most lanes idle."""
        longest = int(np.argmax([bounds(size)[1] for size in self.shape]))
        return 1 if self.packed else longest if below(self.shape[-1], 5) else len(self.shape) - 1

    @property
    def pooled(self) -> bool:
        """Whether lanes lie along a folded axis, and so pool what each has."""
        return self._merged[self.wide][0]

    def _blocks(self, folds: bool) -> list[int]:
        sizes = (ceil_div(size, BLOCK) if axis == self.wide else size for axis, size in enumerate(self.shape))
        return [size for size, (kind, _) in zip(sizes, self._merged, strict=True) if kind == folds]

    @property
    def places(self) -> int:
        return math.prod(self._blocks(False))

    @property
    def steps(self) -> int:
        return math.prod(self._blocks(True))

    @property
    def run(self) -> int:
        """Steps of one part."""
        return ceil_div(self.steps, self.split)

    def index(self, place: Expr, step: Expr, lane: Expr) -> list[Expr]:
        """The coordinates in `shape`. Past the last step or lane, one of them is past its end."""
        along = {kind: iter(unravel(at, self._blocks(kind))) for kind, at in ((False, place), (True, step))}
        index = [next(along[kind]) for kind, _ in self._merged]
        index[self.wide] = index[self.wide] * BLOCK + lane
        return index

    def in_plain(self, index: Sequence[Expr]) -> Sequence[Expr]:
        """Coordinates in `shape`, as the workload's own."""
        return reshaped(index, self.shape, self.plain)

    def fold(self, name: str, join: Join, start: Expr, term: Callable[..., Expr]) -> Known:
        """Stages that fold `term(index, place, part, lane)`. Their names say where each is kept."""
        threads, width = (self.places, self.split, BLOCK), self.shape[self.wide]
        segments = ceil_div(self.run, LONGEST_SUM) if join is operator.add else 1
        length = sizes.smaller(self.run, LONGEST_SUM) if is_open(segments) else ceil_div(self.run, segments)

        def element(step: Expr, place: Expr, part: Expr, lane: Expr) -> Expr:
            index, counts = self.index(place, step, lane), []
            if self.split * segments * length != self.steps:
                counts.append(step < self.steps)
            if self.pooled and width % BLOCK and not self.packed and not is_open(width) and width > BLOCK:
                # The last block starts early and so stays one read. Its lanes that repeat do not count.
                first = self.index(place, step, 0)[self.wide]
                index[self.wide] = tirx.min(first, width - BLOCK) + lane
                counts.append(index[self.wide] >= first)
            elif self.pooled and width % BLOCK:
                counts.append(index[self.wide] < width)
            value = term(index, place, part, lane)
            return let(value, lambda known: tirx.Select(tirx.all(*counts), known, start)) if counts else value

        def line(place: Expr, part: Expr, segment: Expr, lane: Expr) -> Expr:
            step = te.reduce_axis((0, length), "step")
            return folded(join, start, element((part * segments + segment) * length + step, place, part, lane), [step])

        def of_lines(place: Expr, part: Expr, lane: Expr) -> Expr:
            segment = te.reduce_axis((0, segments), "segment")
            return folded(join, start, lines(place, part, segment, lane), [segment])

        if segments != 1:
            lines = te.compute((*threads[:2], segments, BLOCK), line, f"{name}_line")
        known = te.compute(
            threads, of_lines if segments != 1 else lambda p, s, lane: line(p, s, 0, lane), f"{name}_own"
        )
        if self.pooled:
            lanes = self.derived(f"{name}_warp", known)
            known = self.derived(f"{name}_pooled", lambda p, s, _: tree(join, [lanes(p, s, n) for n in range(BLOCK)]))
        if self.split > 1:
            parts = self.derived(f"{name}_shared", known)
            known = self.derived(name, lambda p, _, lane: tree(join, [parts(p, n, lane) for n in range(self.split)]))
        return known

    def derived(self, name: str, value: Known) -> Known:
        """A stage that each thread computes once for its place."""
        return te.compute((self.places, self.split, BLOCK), lambda place, part, lane: value(place, part, lane), name)


def _limit(dtype: str, sign: int) -> Expr:
    if dtype in ("float32", "float16"):
        return tirx.const(sign * math.inf, dtype)
    return tirx.max_value(dtype) if sign > 0 else tirx.min_value(dtype)


def reduced_at(sweep: Sweep, place: Expr, part: Expr, lane: Expr) -> list[Expr]:
    """A thread's result, in the plain coordinates of the data. All but one of those that share it are past the end."""
    index = sweep.index(place, tirx.const(0, "int32"), 0 if sweep.pooled else lane)
    spare = part + (lane if sweep.pooled else tirx.Select(index[sweep.wide] < sweep.shape[sweep.wide], 0, 1))
    first, *rest = (0 if axis in sweep.plain_axes else at for axis, at in enumerate(sweep.in_plain(index)))
    return [tirx.Select(spare == 0, first, sweep.plain[0]), *rest]


def reduce(workload: Reduce, split: int, data: Operand, finish: Finish) -> te.Tensor:
    """In 32 bits or more. An index takes a second pass, for the first element that equals the extreme."""
    sweep = Sweep(workload.data, workload.axes, workload.packed, split)
    data, kind = data.reshape(sweep.shape), workload.kind.removeprefix("arg")
    dtype = workload.dtype if np.dtype(workload.dtype).itemsize >= 4 else "int32" if "int" in data.dtype else "float32"
    join, start = {
        "max": (larger, _limit(dtype, -1)),
        "min": (smaller, _limit(dtype, 1)),
        "prod": (operator.mul, tirx.const(1, dtype)),
    }.get(kind, (operator.add, tirx.const(0, dtype)))
    total = sweep.fold("total", join, start, lambda index, *_: data.clamped(*index).astype(dtype))
    most = 2**31 - 1

    def candidate(index: Sequence[Expr], *thread: Expr) -> Expr:
        at = sweep.in_plain(index)[workload.axes[0]] + tirx.const(0, "int32")

        def rank(value: Expr) -> Expr:
            found = tirx.Select(value == total(*thread), at, most)
            return tirx.Select(tirx.isnan(value), at - most, found) if dtype == "float32" else found

        return let(data.clamped(*index).astype(dtype), rank)

    first = sweep.fold("first", smaller, tirx.const(most, "int32"), candidate) if workload.finds else total

    def element(place: Expr, part: Expr, lane: Expr) -> Expr:
        value = first(place, part, lane)
        value = tirx.Select(value < 0, value + most, value) if workload.finds else value
        if kind == "mean":
            value = quotient(value, workload.count) if "float" in str(value.ty.dtype) else value / workload.count
        index = sweep.in_plain(sweep.index(place, tirx.const(0, "int32"), 0 if sweep.pooled else lane))
        return finish(value.astype(workload.output_dtype), index)

    return te.compute((sweep.places, split, BLOCK), element, OUTPUT)


def byte_range(sweep: Sweep, data: Operand, finish: Finish) -> te.Tensor:
    """The first two lanes hold the scale and the zero point."""
    data, zero = data.reshape(sweep.shape), tirx.const(0, "float32")
    low, high = (sweep.fold(join.__name__, join, zero, lambda at, *_: data.clamped(*at)) for join in (smaller, larger))

    def element(*thread: Expr) -> Expr:
        def either(step: Expr) -> Expr:
            scale = tirx.Select(low(*thread) == high(*thread), zero + 1, step)
            zero_point = quantize(-low(*thread), scale, tirx.const(0, "uint8"), "uint8").astype("float32")
            return tirx.Select(thread[2] == 0, scale, zero_point)

        return finish(let(quotient(high(*thread) - low(*thread), 255), either), thread[2:])

    return te.compute((1, sweep.split, BLOCK), element, OUTPUT)
