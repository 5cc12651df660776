"""Emits calls of template kernels, and keeps track of the layouts that each value exists in."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, te, tirx

from ..choices import Chooser
from ..compute.layout import Finish, unchanged
from ..compute.operand import Operand, Shape, packed_shape, round_up, zero_padded
from ..errors import Error
from ..target import LANES
from ..templates import template_of
from ..templates.function import Choice, make_function
from ..workloads import Elementwise
from .operators import dtype_of, shape_of
from .ragged import index_bounds

LARGEST_TENSOR = 2**31 - 2**16
"""Elements. Kernels index with 32 bits, and a tile's guarded overhang must not overflow them."""


def array_of(constant: ir.Constant) -> np.ndarray:
    """A constant's values, without a copy."""
    return np.from_dlpack(constant.value)


def constant_of(array: np.ndarray) -> ir.Constant:
    """An array as a constant."""
    return relax.const(tvm.runtime.tensor(np.require(array, requirements="C")))


def static_shape(expr: relax.Expr) -> Shape:
    """The shape of a tensor that is known to be static."""
    shape = shape_of(expr)
    assert shape is not None
    return shape


def _same_in_both_layouts(shape: Shape) -> bool:
    return shape[1] % LANES == 0 and shape[2:] == (1, 1)


def check_size(shape: Shape, what: str) -> None:
    """Refuse a tensor that 32-bit indices cannot cover."""
    if math.prod(shape) > LARGEST_TENSOR:
        raise Error(f"{what} has shape {shape} in memory, past what 32-bit indices reach; use a smaller batch or image")


class Arguments:
    """The arguments of one kernel, made as its definition asks for them."""

    def __init__(self) -> None:
        self.values: list[relax.Expr] = []
        self.tensors: list[te.Tensor] = []

    def operand(self, value: relax.Expr, shape: Shape | None = None, name: str = "operand") -> Operand:
        """A value in memory that stores a tensor of `shape`."""
        for known, tensor in zip(self.values, self.tensors, strict=True):
            if known.same_as(value):
                return Operand.of(tensor, shape)
        check_size(static_shape(value), "a tensor")
        name = name if all(tensor.name != name for tensor in self.tensors) else f"{name}{len(self.tensors)}"
        self.values.append(value)
        self.tensors.append(te.placeholder(static_shape(value), dtype_of(value), name))
        return Operand.of(self.tensors[-1], shape)

    def constant(self, array: np.ndarray, channels: int | None) -> Operand:
        """A constant, laid out for a kernel whose lanes are `channels`. A single number goes into the code."""
        shape, dtype = array.shape, str(array.dtype)
        if array.size <= 1 and (array.dtype.kind == "f" or np.all(np.abs(array.astype(float)) < 2**31)):
            number = tirx.const(array.item() if array.size else 0, dtype)
            return Operand(shape, dtype, lambda *_: number, shape)
        if channels == array.size:
            array = zero_padded(array, [round_up(n, LANES) if n == channels else n for n in shape])
        elif array.ndim == 4 and channels == shape[1]:
            batch, blocks, height, width, _ = packed_shape(shape)
            array = zero_padded(array, (batch, blocks * LANES, height, width))
            array = array.reshape(batch, blocks, LANES, height, width).transpose(0, 1, 3, 4, 2)
        return self.operand(constant_of(array), shape, "constant")


class Emitter:
    """Builds the bindings of one function. A value's own variable always stands for its plain form."""

    def __init__(self, builder: relax.BlockBuilder, chooser: Chooser) -> None:
        self.builder = builder
        self.chooser = chooser
        self.bindings: list[relax.Binding] = []
        self._packed: dict[relax.Expr, relax.Var] = {}
        self._born_packed: set[relax.Expr] = set()
        self._unpacked: set[relax.Expr] = set()
        self._named: collections.Counter[str] = collections.Counter()

    def bind(self, value: relax.Expr, var: relax.Var | None = None) -> relax.Var:
        """Bind a value to a variable, or to a new one."""
        value = self.builder.normalize(value)
        var = relax.Var("value", value.ty) if var is None else var
        self.bindings.append(relax.VarBinding(var, value))
        return var

    def is_packed(self, value: relax.Expr) -> bool:
        """Whether a value was computed as NCHW16c."""
        return value in self._born_packed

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
        if self.is_packed(value) and shape == static_shape(value):
            self._packed[var] = self._packed[value]
            self._born_packed.add(var)
        else:
            self.bind(relax.op.reshape(self.plain(value), shape), var)

    def _convert(self, source: relax.Expr, shape: Shape, plain: relax.Var | None) -> relax.Var:
        if _same_in_both_layouts(shape):
            return self.bind(relax.op.reshape(source, packed_shape(shape) if plain is None else shape), plain)
        arguments = Arguments()
        name = "pack" if plain is None else "unpack"
        return self.copy(name, arguments, arguments.operand(source, shape, "data"), plain is None, plain)

    def copy(
        self, name: str, arguments: Arguments, data: Operand, packed: bool, var: relax.Var | None = None
    ) -> relax.Var:
        """Store a view."""
        choice = self.chooser.choose(Elementwise(data.shape, packed, data.dtype))
        choice = Choice(choice.workload, choice.config, choice.origin, copies=True)
        return self.call(name, choice, arguments, [data], unchanged, choice.output_shape, var)

    def weights(self, choice: Choice, source: np.ndarray | Callable[[Arguments], Operand]) -> relax.Expr:
        """Packed weights: constant ones now, run-time ones by a kernel."""
        template = template_of(choice.config)
        if isinstance(source, np.ndarray):
            return constant_of(template.pack_weights(choice.workload, choice.config, source))
        arguments = Arguments()
        packed = template.pack_weights(choice.workload, choice.config, source(arguments))
        return self.copy("pack_weights", arguments, packed, packed=False)

    def result(
        self,
        var: relax.Var,
        name: str,
        choice: Choice,
        arguments: Arguments,
        inputs: Sequence[Operand],
        finish: Finish,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Compute a value, in the layout that its template writes."""
        if template_of(choice.config).writes_packed(choice.workload):
            self._packed[var] = self.call(name, choice, arguments, inputs, finish, choice.output_shape, None, attrs)
            self._born_packed.add(var)
        else:
            self.call(name, choice, arguments, inputs, finish, static_shape(var), var, attrs)

    def call(
        self,
        name: str,
        choice: Choice,
        arguments: Arguments,
        inputs: Sequence[Operand],
        finish: Finish,
        shape: Shape,
        var: relax.Var | None,
        attrs: Mapping[str, Any] | None = None,
    ) -> relax.Var:
        """Define a kernel and call it. Equal kernels share one function."""
        check_size(shape, f"the result of {name}")
        result = template_of(choice.config).define(choice.workload, choice.config, inputs, finish)
        func = make_function(choice, arguments.tensors, result, shape).with_attr(dict(attrs or {}))
        func = func.with_attr(index_bounds(choice.workload, arguments.tensors))
        # TVM would append a bare digit to a name that is taken, and that reads as part of the shape.
        fresh = f"{name}_v{self._named[name] + 1}" if self._named[name] else name
        symbol = self.builder.add_func(func, fresh)
        self._named[name] += symbol.name_hint == fresh
        return self.bind(relax.call_tir(symbol, arguments.values, relax.TensorType(shape, str(result.dtype))), var)
