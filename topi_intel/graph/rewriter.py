"""One linear walk over a dataflow block, which offers each call to a list of rules."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import tvm_ffi
from tvm import ir, relax, tirx

from ..ir import array_of, op_name
from ..shapes.sizes import OpenSizeError

Rule = Callable[["Rewriter", relax.Call], relax.Expr | None]

_SMALL = 64
"""Constants of up to so many elements are the same if their values are; larger ones only if they are one object."""
_DEEPEST = 48
"""Rules that may be running inside one another. Only rules that undo each other's work come near it."""


class Rewriter:
    """Rebuilds a block. A rule sees a call on rebuilt arguments, and gives an `emit`ted replacement or None."""

    def __init__(self, module: ir.IRModule, rules: Sequence[Rule] = ()) -> None:
        self._builder = relax.BlockBuilder(module)
        self._module = module
        # Rules add the functions that they define to this builder.
        self.functions = self._builder
        self._rules = rules
        self._rebuilt: dict[relax.Var, relax.Expr] = {}
        self._producers: dict[relax.Var, relax.Expr] = {}
        self._positions: dict[relax.Var, int] = {}
        self._depth, self._cycling = 0, False
        self._calls: dict[Hashable, list[tuple[relax.Call, relax.Expr]]] = {}
        # What moves and casts of each constant gave.
        self.folded: dict[relax.Expr, list[tuple[relax.Call, relax.Expr]]] = {}
        # Values that are only another layout of a 4-D NCHW one: that one, and the source of each of its axes.
        self.views: dict[relax.Var, tuple[relax.Expr, tuple[int | None, ...]]] = {}

    def producer(self, value: relax.Expr) -> relax.Expr | None:
        return self._producers.get(value) if isinstance(value, relax.Var) else None

    def function(self, call: relax.Call) -> tirx.PrimFunc | None:
        """The function that a `call_tir` calls on a tuple of tensors."""
        direct = op_name(call) == "call_tir" and isinstance(call.args[1], relax.Tuple)
        return self.functions.get()[call.args[0]] if direct else None

    def emit(self, value: relax.Expr) -> relax.Expr:
        """A variable, constant or tuple for `value`, whose operands are such already. The rules apply to it too."""
        if isinstance(value, relax.TupleGetItem) and isinstance(value.tuple_value, relax.Tuple):
            return value.tuple_value.fields[value.index]
        value = self._builder.normalize(value)
        if isinstance(value, relax.Var | relax.Tuple | relax.ShapeExpr | ir.GenericConst):
            return value
        replacement = self._replacement(value) if op_name(value) else None
        return self.bind(value) if replacement is None else replacement

    def _replacement(self, call: relax.Call) -> relax.Expr | None:
        """Rules keep the meaning, so a cycle can end anywhere: none applies again until the outermost has returned."""
        self._cycling = self._depth >= _DEEPEST or (self._cycling and self._depth > 0)
        self._depth += 1
        try:
            for rule in () if self._cycling else self._rules:
                with contextlib.suppress(OpenSizeError):  # A rule that needs fixed sizes does not apply.
                    if (replacement := rule(self, call)) is not None:
                        return replacement
        finally:
            self._depth -= 1
        return None

    def bind(self, value: relax.Expr) -> relax.Var:
        """A variable for a value that no rule is to see."""
        variable = self._builder.emit(value)
        self._producers[variable], self._positions[variable] = value, len(self._positions)
        return variable

    def position(self, variable: relax.Var) -> int:
        """How many calls the new block has before the one that gives this variable."""
        return self._positions[variable]

    def shared(self, call: relax.Call) -> relax.Expr:
        """As `emit`, but equal calls give one value."""
        call = self._builder.normalize(call)
        earlier = self._calls.setdefault((op_name(call), *map(_identity, call.args)), [])
        for other, value in earlier:
            if tvm_ffi.structural_equal(other, call):
                return value
        earlier.append((call, self.emit(call)))
        return earlier[-1][1]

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


def _identity(value: relax.Expr) -> Hashable:
    if isinstance(value, relax.Tuple):
        return tuple(map(_identity, value.fields))
    array = array_of(value)
    if array is not None and array.size <= _SMALL:
        return array.shape, array.dtype.str, array.tobytes()
    return value if isinstance(value, relax.Var) or array is not None else tvm_ffi.structural_hash(value)


def rewrite(module: ir.IRModule, rewriter: Callable[[], Rewriter]) -> ir.IRModule:
    """Run a new rewriter over each dataflow block, in branches and local functions too, and drop what goes unused."""

    def body(sequence: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [type(block)([*map(nested, block.bindings)]) for block in sequence.blocks]
        return relax.SeqExpr([run(b) if isinstance(b, relax.DataflowBlock) else b for b in blocks], sequence.body)

    def run(block: relax.DataflowBlock) -> relax.DataflowBlock:
        own = rewriter()
        own.functions = functions
        return own.run(block)

    def nested(binding: relax.Binding) -> relax.Binding:
        return with_bodies(binding, body)

    functions = relax.BlockBuilder(module.clone())
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            rebuilt = functions.normalize(body(function.body))
            functions.update_func(name, relax.analysis.remove_all_unused(with_body(function, rebuilt)))
    return functions.get()


def with_body(function: relax.Function, body: relax.SeqExpr) -> relax.Function:
    """The same function with another body."""
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def with_bodies(binding: relax.Binding, body: Callable[[relax.SeqExpr], relax.SeqExpr]) -> relax.Binding:
    """A binding whose branches, or whose local function, have gone through `body`."""
    value = binding.value
    if isinstance(value, relax.If):
        return relax.VarBinding(binding.var, relax.If(value.cond, body(value.true_branch), body(value.false_branch)))
    if isinstance(value, relax.Function):
        return relax.VarBinding(binding.var, with_body(value, body(value.body)))
    return binding
