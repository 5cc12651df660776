"""The one test of whether a call is elementwise. It reads the call's own TIR, so no pass has a list of activations."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable, Sequence

import tvm_ffi
from tvm import ir, relax, te, tirx

from ..ir import call_te, collect, dtype_of, op_name, shape_of, static_shape
from ..kernels.operand import Expr, Operand
from ..shapes.sizes import OpenSizeError, broadcast_shape
from ..shapes.symbolic import size_of, sizes_in_call
from .fusion.formula import Formula, formula_of
from .rewriter import Rewriter

_PROBE = (3, 5)
"""A shape on which an operator that treats axes differently shows it."""

_operators: dict[Hashable, bool] = {}


def tensors_of(call: relax.Call) -> list[relax.Expr]:
    """The tensors that an elementwise call reads."""
    args = call.args[1].fields if op_name(call) == "call_tir" else call.args
    return [arg for arg in args if isinstance(arg.ty, relax.TensorType)]


def _is_scalar_function(formula: Formula, shape: Sequence[int]) -> bool:
    """Whether coordinates serve only to read the inputs as numpy broadcasts them."""
    own = dict(zip(formula.axes, shape, strict=True))

    def broadcasts(load: ir.TensorLoad) -> bool:
        along = zip(load.indices[::-1], load.source.shape[::-1], formula.axes[::-1], strict=False)
        return len(load.indices) <= len(own) and all(at.same_as(axis) or size_of(n) == 1 for at, n, axis in along)

    rest = tvm_ffi.structural_map(formula.body, [(ir.TensorLoad, lambda load: tirx.Var("element", load.ty))])
    loads = collect(formula.body, ir.TensorLoad)
    return bool(loads) and all(map(broadcasts, loads)) and {*own, *formula.sizes}.isdisjoint(collect(rest, tirx.Var))


@functools.lru_cache(256)
def _formula(func: tirx.PrimFunc, sizes: tuple[int, ...], shape: tuple[int, ...]) -> Formula | None:
    formula = formula_of(func, sizes)
    return formula if formula and not formula.gathers and _is_scalar_function(formula, shape) else None


def _formula_of_call(rewriter: Rewriter, call: relax.Call) -> Formula | None:
    func = rewriter.function(call)
    try:
        return func and _formula(func, tuple(sizes_in_call(func, call).values()), static_shape(call))
    except OpenSizeError:
        return None


def _probed(call: relax.Call) -> bool:
    """Whether the operator, with these attributes, is a scalar function of operands of any shape."""
    builder, legalize = relax.BlockBuilder(), call.op.get_attr("FLegalize")
    tensors = {arg: relax.Var("operand", relax.TensorType(_PROBE, dtype_of(arg))) for arg in tensors_of(call)}
    try:
        probe = builder.normalize(relax.Call(call.op, [tensors.get(arg, arg) for arg in call.args], call.attrs))
        with warnings.catch_warnings(action="ignore"):
            legal = legalize(builder, probe) if legalize and shape_of(probe) == _PROBE else None
    except (TypeError, ValueError, RuntimeError, AssertionError, IndexError):  # It takes no such operands.
        return False
    if legal is None or op_name(legal) != "call_tir":
        return False
    formula = _formula(builder.get()[legal.args[0]], (), _PROBE)
    # A slice or a pad may happen to copy the probe whole.
    return formula is not None and not (formula.moves and dtype_of(call) == dtype_of(call.args[0]))


def is_elementwise(rewriter: Rewriter, call: relax.Expr | None) -> bool:
    """Whether each element of a call's result is one scalar function of its operands' elements, under broadcasting."""
    if call is None or not op_name(call) or shape_of(call) is None:
        return False
    if op_name(call) == "call_tir":
        return _formula_of_call(rewriter, call) is not None
    tensors, others = tensors_of(call), [arg for arg in call.args if not isinstance(arg.ty, relax.TensorType)]
    if not tensors or not all(map(ir.is_prim_expr, others)) or None in map(shape_of, tensors):
        return False
    key = op_name(call), *map(dtype_of, tensors), tvm_ffi.structural_hash([call.attrs, *others])
    if key not in _operators:
        _operators[key] = _probed(call)
    return _operators[key]


def with_tensors(rewriter: Rewriter, call: relax.Call, tensors: Sequence[relax.Expr]) -> relax.Expr:
    """Emit an elementwise call again, with tensors of other shapes in the place of `tensors_of(call)`."""
    if op_name(call) != "call_tir":
        new = iter(tensors)
        args = [next(new) if isinstance(arg.ty, relax.TensorType) else arg for arg in call.args]
        return rewriter.emit(rewriter.with_arguments(call, args))
    formula, func = _formula_of_call(rewriter, call), rewriter.function(call)
    assert formula is not None and func is not None
    shapes = [static_shape(tensor) for tensor in tensors]

    def element(operands: Sequence[te.Tensor], at: Sequence[Expr]) -> Expr:
        def scalar(operand: te.Tensor, shape: Sequence[int], param: tirx.Var) -> Operand:
            value = operand(*(0 if n == 1 else i for i, n in zip(at[len(at) - len(shape) :], shape, strict=True)))
            ones = (1,) * len(param.shape)
            return Operand(ones, str(operand.dtype), lambda *_: value, ones)

        return formula([*map(scalar, operands, shapes, formula.params)], [0] * len(formula.axes))

    def define(*operands: te.Tensor) -> te.Tensor:
        return te.compute(functools.reduce(broadcast_shape, shapes), lambda *at: element(operands, at), "elementwise")

    return rewriter.emit(call_te(rewriter.functions, define, tensors, call.args[0].name_hint, func.attrs))
