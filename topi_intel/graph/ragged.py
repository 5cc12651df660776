"""FlattenAndUnpad and PadAndUnflatten in a graph: finding their definitions, and bounding their indices."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx

from ..compute.ragged import WORKLOAD, flatten_and_unpad, pad_and_unflatten
from ..lowering.lanes import is_call
from ..workloads import FlattenAndUnpad, Ragged, Workload
from .scheduling import binds_threads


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


def index_bounds(workload: Workload, tensors: Sequence[te.Tensor]) -> dict[str, str]:
    """The function attribute that has the planner test a move's indices."""
    if not isinstance(workload, Ragged):
        return {}
    message = (
        f"an index of {type(workload).__name__} is out of range; for the {' × '.join(map(str, workload.dims))} "
        f"padded rows, give indices from 0 to {workload.rows - 1}"
    )
    # Indices that are also the data are passed once.
    position = [tensor.name for tensor in tensors[:2]].count("indices")
    return {"topi_intel.bounds": json.dumps([dict(position=position, low=0, high=workload.rows, message=message)])}
