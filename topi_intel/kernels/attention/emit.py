"""Emits the attention workload, for matchers and converters alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax

from ...ir import RESHAPES, array_of, dtype_of, op_name, shape_of, static_shape
from ...shapes.sizes import below, is_open
from ...workloads import Attention
from ..anchor import anchor
from ..matching import Graph, made_by

_ABSORBING = -1e30
"""A bias that no score survives in float32."""


def _causal_offset(seen: np.ndarray, queries: int, keys: int) -> int | None:
    """The workload's `causal`, if a mask of (..., keys, queries) hides just the future and leaves each query a key."""
    if is_open(queries, keys):
        return None
    offset = int(seen[0, 0, :, 0].sum()) - 1
    return offset if offset >= 0 and (seen == np.tri(queries, keys, offset, bool).T).all() else None


def _drop_constant_masks(masks: dict[str, relax.Expr], fields: dict[str, Any], queries: int, keys: int) -> None:
    """A constant mask or bias need not be read if it hides nothing, or hides just the future and so is `causal`."""
    bias, mask = (array_of(masks[name]) if name in masks else None for name in ("bias", "mask"))
    if bias is not None and not bias.any():
        del masks["bias"]
    if mask is not None and mask.all():
        del masks["mask"]
    # Beside a second mask, which may hide all that this one shows, a finite number differs from minus infinity.
    hidden = -math.inf if len(masks) > 1 else _ABSORBING
    seen = {"mask": mask if fields.get("fill") is None or fields["fill"] <= hidden else None}
    seen["bias"] = bias == 0 if bias is not None and ((bias == 0) | (bias <= hidden)).all() else None
    for name, array in seen.items():
        if name in masks and array is not None and fields.get("causal") is None:
            if (offset := _causal_offset(array, queries, keys)) is not None:
                fields["causal"] = offset
                del masks[name]


def _unrepeated(graph: Graph, value: relax.Expr) -> relax.Expr:
    """Keys or values before each head was repeated for its group of queries."""
    batch, _, *rest = static_shape(value)
    call = made_by(graph, value, "repeat", *RESHAPES)
    if call is not None and op_name(call) == "repeat":
        return call.args[0] if call.attrs.axis in (1, -3) else value
    spread = None if call is None else made_by(graph, call.args[0], "broadcast_to")
    before, after = ((), ()) if spread is None else (shape_of(spread.args[0]) or (), static_shape(spread))
    if spread is None or len(after) != 5 or (after[0], *after[3:]) != (batch, *rest):
        return value
    fits = before == (*after[:2], 1, *rest)
    return graph.emit(relax.op.reshape(spread.args[0], (*after[:2], *rest))) if fits else value


def emit_attention(
    graph: Graph,
    query: relax.Expr,
    key: relax.Expr,
    value: relax.Expr,
    *,
    bias: relax.Expr | None = None,
    mask: relax.Expr | None = None,
    sink: relax.Expr | None = None,
    **fields: Any,
) -> relax.Expr:
    """The anchor of an `Attention` with these tensors and further fields. Raises `Error` if there is no such one."""
    masks = {name: tensor for name, tensor in (("bias", bias), ("mask", mask)) if tensor is not None}
    queries, keys = static_shape(query)[2], static_shape(key)[2]
    if fields.get("causal") is not None and below(keys - 2, fields["causal"]):  # The first query sees every key.
        fields["causal"] = None
    _drop_constant_masks(masks, fields, queries, keys)
    if "mask" not in masks:
        fields["fill"] = None
    grouped = _unrepeated(graph, key), _unrepeated(graph, value)
    key, value = grouped if static_shape(grouped[0])[:3] == static_shape(grouped[1])[:3] else (key, value)
    if dtype_of(value) != dtype_of(query):
        value = graph.emit(relax.op.astype(value, dtype_of(query)))
    tensors = dict(query=query, key=key, value=value, **masks)
    shapes: dict[str, Any] = {name: static_shape(tensor) for name, tensor in tensors.items()}
    workload = Attention(**shapes, **fields, sink=sink is not None, dtype=dtype_of(query))
    return graph.emit(anchor(workload, *tensors.values(), *([] if sink is None else [sink])))


def heads_first(graph: Graph, result: relax.Expr) -> relax.Expr:
    """The workload's result as (batch, heads, queries, depth), like its query."""
    batch, queries, heads, depth = static_shape(result)
    if 1 in (queries, heads):
        return graph.emit(relax.op.reshape(result, (batch, heads, queries, depth)))
    return graph.emit(relax.op.permute_dims(result, [0, 2, 1, 3]))
