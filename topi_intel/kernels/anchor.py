"""`topi_intel.anchor`, the one Relax operator that stands for any workload."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, relax

from ..errors import Error
from ..ir import dtype_of, op_name, shape_of, static_shape
from ..shapes.sizes import OpenSizeError, Symbol, of_atom, symbols_of
from ..shapes.symbolic import relax_shape
from ..workloads import Workload
from .lookup import candidates

NAME = "topi_intel.anchor"

ir.register_op_attr(NAME, "FPurity", True)
ir.register_op_attr(NAME, "TScriptPrinterName", NAME)
ir.register_op_attr(NAME, "RequiresArgumentShapes", False)
ir.register_op_attr(NAME, "FInferType", lambda call, _builder: call.ty_args[0])


@dataclass(frozen=True)
class Anchored:
    """What a call of the operator says."""

    workload: Workload
    args: tuple[relax.Expr, ...]
    swapped: tuple[str, ...]


def anchor(
    workload: Workload, *args: relax.Expr, shape: Sequence[int] | None = None, swapped: Sequence[str] = ()
) -> relax.Call:
    """A Relax call that computes a workload from one argument for each slot. Several results come as a tuple.

    An argument may have any shape with its slot's count of elements, as may the first result, by `shape`. The slots
    that `swapped` names are given with their axes in reverse.
    """
    name, slots = type(workload).__name__, workload.slots
    if len(args) != len(slots):
        raise Error(f"{name} takes {', '.join(slot.name for slot in slots)}, and was given {len(args)} arguments")
    for slot, arg in zip(slots, args, strict=True):
        given = shape_of(arg)
        if given is None or math.prod(given) != math.prod(slot.shape) or dtype_of(arg) != slot.dtype:
            raise Error(f"the {slot.name} of {name} must be {slot.dtype} of shape {slot.shape}, not {arg.ty}")
    first, *others = workload.results
    if shape is not None and math.prod(shape) != math.prod(first.shape):
        raise Error(f"the result of {name} has the shape {first.shape}, and cannot be {tuple(shape)}")
    if workload.symbols:
        _check_open(workload, args)
    types = [relax.TensorType(relax_shape(first.shape if shape is None else shape), first.dtype)]
    types += [relax.TensorType(relax_shape(slot.shape), slot.dtype) for slot in others]
    text = ir.StringImm(json.dumps([workload.to_json(), list(swapped)]))
    return relax.Call(
        ir.Op.get(NAME), [relax.Tuple(args), text], None, [relax.TupleType(types) if others else types[0]]
    )


def _symbols(args: Sequence[relax.Expr]) -> list[Symbol]:
    return symbols_of(*(size for arg in args for size in static_shape(arg)))


def _check_open(workload: Workload, args: Sequence[relax.Expr]) -> None:
    """The call holds open dimensions by name, and finds them again in its arguments' shapes."""
    names = [each.name for each in _symbols(args)]
    if len(set(names)) < len(names) or not {each.name for each in workload.symbols} <= set(names):
        raise OpenSizeError(f"the open dimensions of {workload} cannot be told by their names")
    if None not in candidates(workload).values():
        raise OpenSizeError(f"no template takes {workload} with open sizes")


def anchored(value: relax.Expr | None) -> Anchored | None:
    """The inverse of `anchor`; None for any other value."""
    if value is None or op_name(value) != NAME:
        return None
    workload, swapped = json.loads(str(value.args[1].value))
    args = tuple(value.args[0].fields)
    own = {each.name: of_atom(each) for each in _symbols(args)}
    return Anchored(Workload.from_json(workload).with_sizes(lambda each: own[each.name]), args, tuple(swapped))
