"""One linear walk over a dataflow block, which offers each call to a list of rules."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tvm
from tvm import ir, relax, tirx

Rule = Callable[["Rewriter", relax.Call], relax.Expr | None]


def op_name(value: relax.Expr | None) -> str:
    """`nn.conv2d` for a call of `relax.nn.conv2d`; empty for anything but an operator's call."""
    if isinstance(value, relax.Call) and isinstance(value.op, ir.Op):
        return value.op.name.removeprefix("relax.")
    return ""


def static_shape(value: relax.Expr) -> tuple[int, ...] | None:
    if not isinstance(value.ty, relax.TensorType) or not isinstance(value.ty.shape, relax.ShapeExpr):
        return None
    sizes = list(value.ty.shape.values)
    return tuple(size.value for size in sizes) if all(isinstance(size, tirx.IntImm) for size in sizes) else None


def array_of(value: relax.Expr) -> np.ndarray | None:
    """A constant's elements. They are not copied, so they must not be written to."""
    if not isinstance(value, ir.GenericConst) or not isinstance(value.value, tvm.runtime.Tensor):
        return None
    try:
        return np.from_dlpack(value.value)
    except (BufferError, RuntimeError):  # On another device, or of a type that numpy does not share.
        return value.value.numpy()


def constant(array: np.ndarray) -> relax.Expr:
    """`relax.const` alone would copy the array twice, and narrow int64."""
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")), str(array.dtype))


def variables(value: relax.Expr) -> Iterator[relax.Var]:
    """The variables that a binding's value reads, once for each reading."""
    if isinstance(value, relax.Var):
        yield value
    elif isinstance(value, relax.Call | relax.Tuple):
        for part in value.args if isinstance(value, relax.Call) else value.fields:
            yield from variables(part)
    elif isinstance(value, relax.TupleGetItem):
        yield from variables(value.tuple_value)


class Rewriter:
    """Rebuilds a block. A rule sees a call on rebuilt arguments, and gives an `emit`ted replacement or None."""

    def __init__(self, module: ir.IRModule, rules: Sequence[Rule] = ()) -> None:
        self._builder = relax.BlockBuilder(module)
        self._rules = rules
        self._rebuilt: dict[relax.Var, relax.Expr] = {}
        self._producers: dict[relax.Var, relax.Expr] = {}
        # Values that are only another layout of a 4-D NCHW one: that one, and the source of each of its axes.
        self.views: dict[relax.Var, tuple[relax.Expr, tuple[int | None, ...]]] = {}

    def producer(self, value: relax.Expr) -> relax.Expr | None:
        return self._producers.get(value) if isinstance(value, relax.Var) else None

    def emit(self, value: relax.Expr) -> relax.Expr:
        """A variable, constant or tuple for `value`, whose operands are such already. The rules apply to it too."""
        if isinstance(value, relax.TupleGetItem) and isinstance(value.tuple_value, relax.Tuple):
            return value.tuple_value.fields[value.index]
        value = self._builder.normalize(value)
        if isinstance(value, relax.Var | relax.Tuple | relax.ShapeExpr | ir.GenericConst):
            return value
        if op_name(value):
            for rule in self._rules:
                if (replacement := rule(self, value)) is not None:
                    return replacement
        variable = self._builder.emit(value)
        self._producers[variable] = value
        return variable

    def substitute(self, value: relax.Expr) -> relax.Expr:
        if isinstance(value, relax.Var):
            return self._rebuilt.get(value, value)
        if isinstance(value, relax.Tuple):
            return relax.Tuple([self.substitute(field) for field in value.fields])
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(self.substitute(value.tuple_value), value.index)
        if isinstance(value, relax.Call) and not ir.is_prim_expr(value):
            return self.with_arguments(value, [self.substitute(argument) for argument in value.args])
        return value

    def with_arguments(self, call: relax.Call, arguments: Sequence[relax.Expr]) -> relax.Call:
        return relax.Call(self.substitute(call.op), arguments, attrs=call.attrs, ty_args=call.ty_args)

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        return self.emit(self.substitute(binding.value))

    def run(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        self._builder._begin_dataflow_block()
        for binding in block.bindings:
            if isinstance(binding, relax.MatchCast):
                value = self.emit(self.substitute(binding.value))
                self._builder.emit_normalized(relax.MatchCast(binding.var, value, binding.ty))
            elif not _holds_tensors(binding.var.ty):
                # Types may name a shape's or a scalar's variable, so it stays.
                value = self._builder.normalize(self.substitute(binding.value))
                self._builder.emit_normalized(relax.VarBinding(binding.var, value))
                self._producers[binding.var] = value
            else:
                value = self._rebuilt[binding.var] = self.rebuild(binding)
                if not isinstance(binding.var, relax.DataflowVar):  # The rest of the function knows it by this name.
                    self._builder.emit_normalized(relax.VarBinding(binding.var, value))
        return self._builder._end_block()


def _holds_tensors(kind: ir.Type) -> bool:
    return isinstance(kind, relax.TensorType | relax.TupleType)
