"""Follows a `main` that is a flat list of calls to the bytes that each call reads and writes."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, relax

from ..errors import Error
from ..ir import Shape, array_of, check_size, dtype_of, is_reshape, leaf_types, op_name, shape_of
from ..shapes.sizes import detached
from .memory import Value


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


class Call(NamedTuple):
    """A `call_tir`, with its tensors: the arguments, and then the results."""

    symbol: ir.GlobalVar
    expr: relax.Call
    values: list[Value]
    results: list[Value]


class Trace:
    """The calls of `main`, and its outputs."""

    def __init__(self, main: relax.Function) -> None:
        self.shapes: dict[Shape, None] = {}
        """Those of all values."""
        self.values: dict[relax.Expr, Any] = {param: self._new(param.ty, pinned=True) for param in main.params}
        self._constants: dict[Hashable, list[Value]] = collections.defaultdict(list)
        self.calls: list[Call] = []
        for block in main.body.blocks:
            for binding in block.bindings:
                self.values[binding.var] = self.evaluate(binding.value)
        self.outputs: list[Value] = _leaves(self.evaluate(main.body.body))
        for output in self.outputs:
            output.pinned = True

    def _new(self, ty: Any, pinned: bool = False) -> Value:
        shape = shape_of(ty)
        if shape is None:
            raise Error(f"the size of a value of type {ty} does not follow from the inputs' shapes; use tvm.compile")
        check_size(shape, "a tensor")
        self.shapes[shape := tuple(map(detached, shape))] = None
        return Value(math.prod(shape) * np.dtype(dtype_of(ty)).itemsize, pinned=pinned)

    def _constant(self, array: np.ndarray) -> Value:
        """Constants with the same bytes are stored once, as those of a file that repeats a shared weight."""
        raw = array.reshape(-1).view(np.uint8)
        alike = self._constants[array.shape, array.dtype.str, raw[:: max(1, raw.size // 256) | 1].tobytes()]
        for value in alike:
            if np.array_equal(np.asarray(value.content).reshape(-1).view(np.uint8), raw):
                return value
        alike.append(Value(array.nbytes, array, pinned=True))
        return alike[-1]

    def evaluate(self, expr: relax.Expr) -> Any:
        if expr in self.values:
            return self.values[expr]
        if (array := array_of(expr)) is not None:
            return self.values.setdefault(expr, self._constant(array))
        if isinstance(expr, relax.Tuple):
            return [self.evaluate(part) for part in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.evaluate(expr.tuple_value)[expr.index]
        if is_reshape(expr):
            return self.evaluate(expr.args[0])
        if op_name(expr) == "call_tir" and len(expr.args) == 2:
            results = [self._new(ty) for ty in leaf_types(expr.ty)]
            tensors = [self.evaluate(arg) for arg in expr.args[1].fields if not ir.is_prim_expr(arg)]
            self.calls.append(Call(expr.args[0], expr, [*_leaves(tensors), *results], results))
            return results if hasattr(expr.ty, "fields") else results[0]
        what = f"relax.{op_name(expr)}" if op_name(expr) else type(expr).__name__
        raise Error(f"the model holds {what}, which needs TVM's virtual machine; only tvm.compile supports it")
