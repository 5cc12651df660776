"""Follows a `main` that is a flat list of calls to the bytes that each call reads and writes."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from tvm import ir, relax

from ..errors import Error
from ..ir import array_of, check_size, dtype_of, is_reshape, leaf_types, op_name, shape_of
from .memory import Value


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


def _new_value(ty: Any, pinned: bool = False) -> Value:
    shape = shape_of(ty)
    if shape is None:
        raise Error(
            f"a value of type {ty} has a size that is known only at run time; give input_shapes, or use tvm.compile"
        )
    check_size(shape, "a tensor")
    return Value(math.prod(shape) * np.dtype(dtype_of(ty)).itemsize, pinned=pinned)


class Trace:
    """The calls of `main`, each with its arguments and then its results, and the outputs."""

    def __init__(self, main: relax.Function) -> None:
        self.values: dict[relax.Expr, Any] = {param: _new_value(param.ty, pinned=True) for param in main.params}
        self._constants: dict[Hashable, list[Value]] = collections.defaultdict(list)
        self.calls: list[tuple[ir.GlobalVar, list[Value]]] = []
        for block in main.body.blocks:
            for binding in block.bindings:
                self.values[binding.var] = self.evaluate(binding.value)
        self.outputs: list[Value] = _leaves(self.evaluate(main.body.body))
        for output in self.outputs:
            output.pinned = True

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
            results = [_new_value(ty) for ty in leaf_types(expr.ty)]
            self.calls.append((expr.args[0], [*_leaves(self.evaluate(expr.args[1])), *results]))
            return results if hasattr(expr.ty, "fields") else results[0]
        what = f"relax.{op_name(expr)}" if op_name(expr) else type(expr).__name__
        raise Error(f"the model holds {what}, which needs TVM's virtual machine; only tvm.compile supports it")
