"""What the templates of composite workloads have in common, and the config that runs one as its parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm_ffi
from tvm import s_tir, te, tirx

from ..errors import Error
from ..ir import collect
from ..target import Family
from ..workloads import Composite
from .base import C, Config, Template
from .imperative import Array, Routine, extern
from .matching import template
from .operand import BLOCK, Expr, Operand, let, packed_shape
from .output import OUTPUT, Epilogues, Finish, masked, unchanged

K = TypeVar("K", bound=Composite)

FUSED_RATE = 0.9
"""The share of the peak that a fused kernel is taken to reach, after all that its `effort` counts."""


@dataclass(frozen=True)
class PartsConfig(Config):
    """Not in one kernel. Each part, or shorter composite, has a config of its own."""

    template = "parts"


@template
class Parts(Template[Composite, PartsConfig]):
    """It defines no kernel. It stands in a composite's space, so that the chooser and the tuner can prefer it."""

    config = PartsConfig
    operators = (Composite,)
    takes_open_sizes = True

    def defaults(self, family: Family) -> dict[PartsConfig, float]:
        return {PartsConfig(): 1.0}

    def define(self, workload: Composite, config: PartsConfig, inputs: Sequence[Operand], finish: Finish) -> Any:
        raise Error(f"{workload} runs as its parts, and has no kernel")


def _coordinates(index: Sequence[Expr]) -> list[Expr]:
    return [tirx.const(at, "int32") if isinstance(at, int) else at for at in index]


def _unrounded(value: Expr) -> Expr:
    """As a float32. What is not stored need not be rounded, so a last cast from that type is left out."""
    if isinstance(value, tirx.Let):
        return tirx.Let(value.var, value.value, _unrounded(value.body))
    wide = isinstance(value, tirx.Cast) and str(value.value.ty.dtype) == "float32"
    return value.value if wide else value.astype("float32")


def _apart(epilogue: Expr, total: tirx.Var) -> tuple[Expr, Expr] | None:
    """If all that an epilogue does with `total` is to add something first: that, and the epilogue without the sum."""
    for outer in collect(epilogue, tirx.Let):
        if isinstance(inner := outer.body, tirx.Let) and isinstance(inner.body, tirx.Add):
            terms = {outer.var: outer.value, inner.var: inner.value}
            added = [term for term in terms.values() if not term.same_as(total)]
            if {inner.body.a, inner.body.b} == terms.keys() and len(added) == 1:
                reads = [var for var in collect(epilogue, tirx.Var) if var.same_as(total)]
                drop = tirx.Let, lambda each, own=outer: total if each.var.same_as(own.var) else each
                return (added[0], tvm_ffi.structural_map(epilogue, [drop])) if len(reads) == 1 else None
    return None


@dataclass(frozen=True)
class Chain:
    """A composite's inputs, its epilogues and its result, as its routine uses them."""

    code: Routine
    workload: Composite
    inputs: dict[str, Operand]
    finish: Finish
    result: Array

    def _epilogue(self, layer: str) -> Finish:
        inner = self.finish.inner if isinstance(self.finish, Epilogues) else ()
        return inner[[*self.workload.layers()].index(layer)] if inner else unchanged

    def bias(self, layer: str, image: Expr, channel: Expr) -> Expr | None:
        """What an inner layer's epilogue first adds to all of a channel. A sum that starts from it saves that step."""
        total, pixel = tirx.Var("total", self.workload.dtype), [tirx.Var(axis, "int32") for axis in "yx"]
        index = _coordinates((image, channel))
        found = _apart(self._epilogue(layer)(total, [*index, *pixel]), total)
        known = {var for at in index for var in collect(at, tirx.Var)}
        return found[0] if found and known.issuperset(collect(found[0], tirx.Var)) else None

    def activated(self, layer: str, total: Expr, index: Sequence[Expr], biased: bool = False) -> Expr:
        """An inner layer's sum after its epilogue, in float32; zero past its channels. `biased`: it has its `bias`."""
        part, index, epilogue = self.workload.part(layer), _coordinates(index), self._epilogue(layer)

        def onward(known: tirx.Var) -> Expr:
            found = _apart(epilogue(known, index), known)
            assert found is not None
            return found[1]

        total = total.astype(part.dtype)
        value = _unrounded(let(total, onward) if biased else epilogue(total, index))
        # The lowering drops this test where whole tiles of channels make it hold.
        return let(value, lambda known: tirx.Select(index[1] < part.output[1], known, 0.0))

    def store(self, total: Expr, image: Expr, block: Expr, lane: Expr, *pixel: Expr) -> None:
        """Store one of the last layer's sums: an image's as NCHW16c, a matrix's as it is."""
        index, channels = _coordinates((image, block * BLOCK + lane, *pixel)), self.workload.output[1]
        if pixel:
            value = masked(total.astype(self.workload.dtype), index, channels, self.finish)
            self.result[(image, block, *pixel, lane)] = value
            return
        with self.code.when(index[1] < channels):
            self.result[tuple(index)] = self.finish(total.astype(self.workload.dtype), index)


class Fused(Template[K, C]):
    """Base of the templates that keep the tensors between layers in local memory or registers.

    TE has no stage that lives on from one turn of a loop to the next, so each is a routine, and needs no schedule.
    """

    packed = True
    needs_constant_weights = True
    takes_open_sizes = True

    def write(self, code: Routine, chain: Chain, workload: K, config: C) -> None:
        """The kernel's statements."""
        raise NotImplementedError

    def candidates(self, workload: K, family: Family) -> Sequence[C]:
        """The search space. Tiles must suit several layers' sizes at once, which no list of knobs' values does."""
        raise NotImplementedError

    def entries(self, workload: K, family: Family) -> Sequence[tuple[C, float]]:
        return [(config, FUSED_RATE) for config in self.candidates(workload, family)]

    def declines_resources(self, family: Family, local_memory: int, registers: float) -> str | None:
        """Which of the family's limits a kernel would pass that needs so many bytes, and registers a lane."""
        if local_memory > family.local_memory:
            return f"it needs {local_memory} bytes of local memory, and {family.name} has {family.local_memory}"
        if registers > family.registers:
            return f"it needs {registers:g} registers a lane, and {family.name} has {family.registers}"
        return None

    def space(self, workload: K, family: Family) -> list[C]:
        listed = (config for config, _ in self.entries(workload, family))
        fitted = dict.fromkeys(self.fit(workload, each) for each in (*listed, *self.candidates(workload, family)))
        return [config for config in fitted if self.misfit(workload, config, family) is None]

    def define(self, workload: K, config: C, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        named, zeros = dict(zip(workload.inputs, inputs, strict=True)), [tirx.const(0, "int32")] * len(workload.output)
        dtype = str(finish(tirx.Var("sum", workload.dtype), zeros).ty.dtype)
        shape = packed_shape(workload.output) if self.writes_packed(workload) else workload.output

        def write(code: Routine, result: Array) -> None:
            self.write(code, Chain(code, workload, named, finish, result), workload, config)

        return extern(write, shape, dtype, OUTPUT)

    def schedule(self, sch: s_tir.Schedule, workload: K, config: C, family: Family) -> None:
        pass
