"""One workload as a Relax module, on plain tensors, by the same steps as a network's kernels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
import tvm
from tvm import ir, relax, tirx

from ...choices import Chooser
from ...errors import Error
from ...ir import constant, dtype_of
from ...kernels.anchor import anchor
from ...kernels.operand import Expr, Operand
from ...workloads import Slot, Workload
from .arguments import Arguments
from .formula import applying
from .groups import Group
from .nodes import Node, anchor_node
from .wiring import Wiring

Epilogue = Callable[[Expr], Expr]


def _applied(epilogue: Epilogue, value: Expr) -> Expr:
    try:
        result = epilogue(value)
    except Exception as error:
        raise Error(f"the epilogue must map one scalar TVM expression to another, but it raised: {error}") from error
    if isinstance(result, int | float):
        return tirx.const(result, value.ty.dtype)
    if not isinstance(result, ir.Expr) or not isinstance(result.ty, ir.PrimType):
        raise Error(f"the epilogue must return a scalar TVM expression, not {type(result).__name__}")
    return result


def single_module(
    workload: Workload,
    chooser: Chooser,
    epilogue: Epilogue | None = None,
    weights: Mapping[str, np.ndarray] | None = None,
) -> tvm.IRModule:
    """`main` takes the workload's inputs, but for the weights to pack that `weights` holds, which are constants."""
    known = {slot.name: constant(weights[slot.name]) for slot in workload.slots if weights and slot.role == "weight"}
    params = {slot.name: _variable(slot) for slot in workload.slots if slot.name not in known}
    chooser = dataclasses.replace(chooser, packs_ahead=True)
    data, *rest = ((known | params)[slot.name] for slot in workload.slots)
    nodes = []
    for piece in chooser.cut(workload):
        own, rest = rest[: len(piece.slots) - 1], rest[len(piece.slots) - 1 :]
        nodes.append(anchor_node(anchor(piece, data, *own), [_variable(slot) for slot in piece.results]))
        data = nodes[-1].var
    *earlier, node = nodes
    group = Group([node], node)
    if epilogue is not None:
        formula = applying(functools.partial(_applied, epilogue), workload.output, workload.output_dtype)
        result = relax.Var("output", relax.TensorType(workload.output, str(formula.body.ty.dtype)))
        group.nodes.append(Node(relax.VarBinding(result, node.var), (node.var,), formula=formula))

    builder, result = relax.BlockBuilder(), group.nodes[-1].var
    wiring = Wiring(builder, chooser, nodes)
    for each in earlier:
        wiring.kernel(Group([each], each))
    if 0 in workload.slots[0].shape and 0 not in workload.output:  # Only padding is left.
        zero = tirx.const(0, workload.output_dtype)
        value = zero if epilogue is None else _applied(epilogue, zero)
        padding = Operand(workload.output, dtype_of(result), lambda *_: value, workload.output)
        wiring.emitter.copy("padding", Arguments(), padding, packed=False, var=result)
    else:
        wiring.kernel(group)
    wiring.layouts.plain(result)
    results = relax.Tuple([result, *node.others]) if node.others else result
    body = builder.normalize(relax.SeqExpr([relax.BindingBlock(wiring.emitter.bindings)], results))
    builder.add_func(relax.Function(list(params.values()), body).with_attr("global_symbol", "main"), "main")
    return builder.get()


def _variable(slot: Slot) -> relax.Var:
    return relax.Var(slot.name, relax.TensorType(slot.shape, slot.dtype))
