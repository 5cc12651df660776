"""Follows a `main` that is a flat list of calls to the bytes that each call reads and writes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import ir, relax

from ..errors import Error
from ..graph.emitter import array_of, check_size
from ..graph.operators import is_reshape, operator_of, shape_of
from .memory import Value


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


def tensor_types(ty: Any) -> list[Any]:
    """The types of the tensors in a value, however its tuples nest."""
    return [leaf for part in ty.fields for leaf in tensor_types(part)] if hasattr(ty, "fields") else [ty]


def _new_value(ty: Any, pinned: bool = False) -> Value:
    shape = shape_of(relax.Var("tensor", ty))
    if shape is None:
        raise Error(
            f"a value of type {ty} has a size that is known only at run time; give input_shapes, or use tvm.compile"
        )
    check_size(shape, "a tensor")
    return Value(math.prod(shape) * np.dtype(str(ty.dtype)).itemsize, pinned=pinned)


class Trace:
    """The calls of `main`, each with its arguments and then its results, and the outputs."""

    def __init__(self, main: relax.Function) -> None:
        self.values: dict[relax.Expr, Any] = {param: _new_value(param.ty, pinned=True) for param in main.params}
        self.calls: list[tuple[ir.GlobalVar, list[Value]]] = []
        for block in main.body.blocks:
            for binding in block.bindings:
                self.values[binding.var] = self.evaluate(binding.value)
        self.outputs: list[Value] = _leaves(self.evaluate(main.body.body))
        for output in self.outputs:
            output.pinned = True

    def evaluate(self, expr: relax.Expr) -> Any:
        if expr in self.values:
            return self.values[expr]
        if isinstance(expr, ir.Constant):
            array = array_of(expr)
            return self.values.setdefault(expr, Value(array.nbytes, array, pinned=True))
        if isinstance(expr, relax.Tuple):
            return [self.evaluate(part) for part in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.evaluate(expr.tuple_value)[expr.index]
        if is_reshape(expr):
            return self.evaluate(expr.args[0])
        if operator_of(expr) == "relax.call_tir" and len(expr.args) == 2:
            results = [_new_value(ty) for ty in tensor_types(expr.ty)]
            self.calls.append((expr.args[0], [*_leaves(self.evaluate(expr.args[1])), *results]))
            return results if hasattr(expr.ty, "fields") else results[0]
        what = operator_of(expr) or type(expr).__name__
        raise Error(f"the model holds {what}, which needs TVM's virtual machine; only tvm.compile supports it")
