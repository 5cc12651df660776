"""Which layouts each value exists in, and the copies between them."""

from __future__ import annotations

from collections.abc import Mapping

from tvm import relax

from ...ir import static_shape
from ...kernels.operand import BLOCK, Shape, packed_shape
from ...shapes.symbolic import defining, relax_shape
from .arguments import Arguments
from .emitter import Emitter
from .wanted import Wanted


def _same_in_both_layouts(shape: Shape) -> bool:
    return shape[1] % BLOCK == 0 and shape[2:] == (1, 1)


class Layouts:
    """A value's own variable always stands for its plain form."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._packed: dict[relax.Expr, relax.Var] = {}
        self._born_packed: set[relax.Expr] = set()
        self._unpacked: set[relax.Expr] = set()
        self.wanted: Mapping[relax.Expr, Wanted] = {}
        self.laid_out: dict[relax.Expr, tuple[relax.Var, Wanted]] = {}
        """The values that exist only in the layout that was wanted of them."""

    def born_packed(self, var: relax.Var, packed: relax.Var) -> None:
        """Note that a value was computed as NCHW16c."""
        self._packed[var] = packed
        self._born_packed.add(var)

    def is_packed(self, value: relax.Expr) -> bool:
        """Whether a value was computed as NCHW16c."""
        return value in self._born_packed or (value in self.laid_out and self.laid_out[value][1].packed)

    def has_packed(self, value: relax.Expr) -> bool:
        """Whether a value exists as NCHW16c, be it only as a copy."""
        return value in self._packed

    def stored(self, value: relax.Expr) -> relax.Expr:
        """The value in the layout that it was computed in."""
        return self._packed[value] if self.is_packed(value) else value

    def packed(self, value: relax.Expr) -> relax.Var:
        """The value as NCHW16c."""
        if value not in self._packed:
            self._packed[value] = self._convert(value, static_shape(value), None)
        return self._packed[value]

    def plain(self, value: relax.Expr) -> relax.Expr:
        """The value in its plain layout."""
        if self.is_packed(value) and value not in self._unpacked:
            self._unpacked.add(self._convert(self._packed[value], static_shape(value), value))
        return value

    def reshape(self, value: relax.Expr, var: relax.Var) -> None:
        """Give a value another shape, which moves no data unless it must be unpacked."""
        shape = static_shape(var)
        if value in self.laid_out:
            self.laid_out[var] = self.laid_out[value]
        elif self.is_packed(value) and shape == static_shape(value):
            self.born_packed(var, self._packed[value])
        elif self.is_packed(value) and len(shape) == 4 and shape[:2] == static_shape(value)[:2]:
            self.born_packed(var, self._reshaped(self._packed[value], packed_shape(shape)))
        else:
            self._reshaped(self.plain(value), shape, var)

    def _reshaped(self, value: relax.Expr, shape: Shape, var: relax.Var | None = None) -> relax.Var:
        return self._emitter.bind(relax.op.reshape(value, relax_shape(shape)), var)

    def _convert(self, source: relax.Expr, shape: Shape, plain: relax.Var | None) -> relax.Var:
        if _same_in_both_layouts(shape):
            return self._reshaped(source, packed_shape(shape) if plain is None else shape, plain)
        arguments, name = Arguments(), "pack" if plain is None else "unpack"
        with defining(shape):
            return self._emitter.copy(name, arguments, arguments.operand(source, shape, "data"), plain is None, plain)
