"""FlattenAndUnpad and PadAndUnflatten in a graph: finding their definitions, and testing their indices."""

from __future__ import annotations

import json
from typing import Any

import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from ..compute.operand import ceil_div
from ..compute.ragged import WORKLOAD, flatten_and_unpad, pad_and_unflatten
from ..lowering.lanes import is_call
from ..target import LANES
from ..workloads import FlattenAndUnpad, Ragged, Workload
from .scheduling import binds_threads

_TURNS = 64
"""Indices that one lane tests."""


def _collect(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, [(kind, found.append)])
    return found


def marked_workload(func: tirx.PrimFunc) -> Workload | None:
    """The workload of an unscheduled function that is one marked definition, of its data and then its indices."""
    blocks = [block for block in _collect(func.body, s_tir.SBlock) if block.name_hint != "root"]
    if len(blocks) != 1 or WORKLOAD not in blocks[0].annotations or len(func.params) != 3 or binds_threads(func):
        return None
    (choice,) = (call for call in _collect(blocks[0].body, ir.Call) if is_call(call, "if_then_else"))
    in_order = all(load.source.same_as(func.params[1]) for load in _collect(choice.args[0], ir.TensorLoad))
    return Workload.from_json(json.loads(str(blocks[0].annotations[WORKLOAD]))) if in_order else None


def call_again(builder: relax.BlockBuilder, workload: Ragged, data: relax.Expr, indices: relax.Expr) -> relax.Expr:
    """A call of the workload's definition on data that may have another type."""
    if isinstance(workload, FlattenAndUnpad):
        return builder.call_te(flatten_and_unpad, data, indices)
    return builder.call_te(pad_and_unflatten, data, indices, workload.dims)


def index_error(workload: Ragged) -> str:
    """What to tell a user whose indices are out of range."""
    return (
        f"an index of {type(workload).__name__} is out of range; for the {' × '.join(map(str, workload.dims))} "
        f"padded rows, give indices from 0 to {workload.rows - 1}"
    )


def index_test(workload: Ragged) -> tirx.PrimFunc:
    """A scheduled function of the indices and a flag, which it sets if one of them is out of range."""
    indices = tirx.decl_buffer((workload.count,), workload.index_dtype, "indices")
    flag = tirx.decl_buffer((1,), "int32", "flag")
    piece, turn, lane = (tirx.Var(name, "int32") for name in ("piece", "turn", "lane"))
    k = (piece * _TURNS + turn) * LANES + lane
    index = indices[tirx.min(k, workload.count - 1)]
    body = tirx.IfThenElse(tirx.any(index < 0, index >= workload.rows), tirx.BufferStore(flag, 1, [0]), None)
    body = tirx.For(turn, 0, min(_TURNS, ceil_div(workload.count, LANES)), tirx.ForKind.SERIAL, body)
    for var, extent, tag in (
        (lane, LANES, "threadIdx.x"),
        (piece, ceil_div(workload.count, _TURNS * LANES), "blockIdx.x"),
    ):
        thread = tirx.IterVar(ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(thread, "thread_extent", extent, body)
    return tirx.PrimFunc([indices, flag], body)
