"""Defines kernels, and binds their calls."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tvm import relax, te, tirx

from ...choices import Chooser
from ...ir import BOUNDS, bounds_attr, check_size
from ...kernels.function import Choice, make_function, relaid
from ...kernels.operand import Expr, Operand, Shape
from ...kernels.output import Finish, unchanged
from ...shapes.symbolic import extents_of, relax_shape, size_arguments
from ...workloads import Elementwise
from .arguments import Arguments
from .bfloat16 import define

_observer: ContextVar[Callable[[str, tirx.PrimFunc], None] | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observing(observer: Callable[[str, tirx.PrimFunc], None]) -> Iterator[None]:
    """Hand each new kernel to `observer`, with its name, as soon as it is defined."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class Emitter:
    """Builds the bindings of one function."""

    def __init__(self, builder: relax.BlockBuilder, chooser: Chooser) -> None:
        self.builder = builder
        self.chooser = chooser
        self.bindings: list[relax.Binding] = []
        self._defined: dict[Hashable, tuple[Any, list[relax.TensorType], list[Any]]] = {}
        self._named: collections.Counter[str] = collections.Counter()

    def bind(self, value: relax.Expr, var: relax.Var | None = None) -> relax.Var:
        """Bind a value to a variable, or to a new one."""
        value = self.builder.normalize(value)
        var = relax.Var("value", value.ty) if var is None else var
        self.bindings.append(relax.VarBinding(var, value))
        return var

    def copy(
        self,
        name: str,
        arguments: Arguments,
        data: Operand,
        packed: bool,
        var: relax.Var | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> relax.Var:
        """Store a view."""
        choice = dataclasses.replace(self.chooser.choose(Elementwise(data.shape, packed, data.dtype)), copies=True)
        return self.call(name, choice, arguments, [data], unchanged, choice.output_shape, [var], attrs)

    def call(
        self,
        name: str,
        choice: Choice,
        arguments: Arguments,
        inputs: Sequence[Operand],
        finish: Finish,
        shape: Shape,
        variables: Sequence[relax.Var | None],
        attrs: Mapping[str, Any] | None = None,
        layout: tuple[Shape, Callable[..., Sequence[Expr]]] | None = None,
        signature: Hashable | None = None,
    ) -> relax.Var:
        """Define a kernel and call it. Equal kernels share one function. Returns the first result.

        That has `shape`, unless `layout` gives another, and where each element goes in it.
        A `signature` stands for all that `inputs` and `finish` do, so that equal layers are defined once.
        """
        tensors = tuple((str(each.name), extents_of(each), str(each.dtype)) for each in arguments.tensors)
        key = signature, choice, tensors, shape, tuple(arguments.bounds), str(attrs)
        if signature is None or layout is not None or key not in self._defined:
            definition = self._define(name, choice, arguments, inputs, finish, shape, attrs, layout)
            self._defined |= {key: definition} if layout is None else {}
        else:
            definition = self._defined[key]
        symbol, types, sizes = definition
        values = [*arguments.values, *sizes]
        if len(types) == 1:
            return self.bind(relax.call_tir(symbol, values, types[0]), variables[0])
        together = self.bind(relax.call_tir(symbol, values, types))
        return [self.bind(relax.TupleGetItem(together, index), var) for index, var in enumerate(variables)][0]

    def _define(
        self,
        name: str,
        choice: Choice,
        arguments: Arguments,
        inputs: Sequence[Operand],
        finish: Finish,
        shape: Shape,
        attrs: Mapping[str, Any] | None,
        layout: tuple[Shape, Callable[..., Sequence[Expr]]] | None,
    ) -> tuple[Any, list[relax.TensorType], list[Any]]:
        """The function's symbol, its results' types, and the sizes that a call passes."""
        check_size(shape, f"the result of {name}")
        defined = define(choice, inputs, finish)
        results = [defined] if isinstance(defined, te.Tensor) else list(defined)
        func = make_function(choice, arguments.tensors, results, shape).with_attr(dict(attrs or {}))
        if layout is not None:
            func, shape = relaid(func, len(arguments.tensors), *layout), layout[0]
        func = func.with_attr(BOUNDS, bounds_attr(arguments.bounds)) if arguments.bounds else func
        # TVM would append a bare digit to a name that is taken, and that reads as part of the shape.
        fresh = f"{name}_v{self._named[name] + 1}" if self._named[name] else name
        symbol = self.builder.add_func(func, fresh)
        if symbol.name_hint == fresh:
            self._named[name] += 1
            if (observer := _observer.get()) is not None:
                observer(fresh, func)
        shapes = [shape, *(slot.shape for slot in choice.workload.results[1:])]
        types = [
            relax.TensorType(relax_shape(each), str(result.dtype)) for each, result in zip(shapes, results, strict=True)
        ]
        return symbol, types, size_arguments(func)
