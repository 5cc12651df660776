"""Operators on the positions in a sequence: rotary embeddings, and writing into a key cache."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import relax
from tvm.relax import op

from ....errors import Error
from ....ir import array_of
from ....kernels.kv_cache import overwritten
from ....kernels.rope import Rotation
from ..structure import MICROSOFT, Form
from ..table import Node, Value, converter, value_shape
from .gathers import indexer


def _rotate(node: Node, tables: Sequence[relax.Expr], heads: int | None) -> relax.Expr:
    """`tables` are the cosines and sines, as (batch, length, angles)."""
    shape = node.shape()
    if len(shape) not in (3, 4) or (len(shape) == 3 and (not heads or shape[2] % heads)):
        raise Error(f"its input of shape {shape} cannot be split into {heads or 'an unstated number of'} heads")
    depth = shape[3] if len(shape) == 4 else shape[2] // (heads or 1)
    rotated, given = node.get("rotary_embedding_dim") or depth, value_shape(tables[0])
    fits = len(given) == 3 and given[0] in (1, shape[0]) and given[1] == shape[-2] and given[2] >= rotated // 2
    if rotated % 2 or rotated > depth or not fits or value_shape(tables[1]) != given:
        raise Error(f"its tables of shape {given} cannot turn {rotated} elements of each head in {shape}")
    rotation = Rotation(depth, rotated, bool(node.get("interleaved")))
    return node.compute(shape, rotation.element, node.tensor(0), *tables)


def _rows(node: Node, index: int, positions: relax.Expr) -> Any:
    known, table = array_of(positions), node.known(index)
    if known is not None and table is not None and 0 <= known.min() <= known.max() < len(table):
        return node.as_tensor(table[known])
    return indexer(node).take(node.tensor(index), positions, negative=False)


@converter("RotaryEmbedding")
def _rotary_embedding(node: Node) -> relax.Expr:
    tables = [_rows(node, index, node.tensor(3)) if node.has(3) else node.tensor(index) for index in (1, 2)]
    return _rotate(node, tables, node.get("num_heads"))


@converter("RotaryEmbedding", domain=MICROSOFT, form=Form(4, "interleaved num_heads rotary_embedding_dim scale"))
def _onnx_runtimes_rotary_embedding(node: Node) -> relax.Expr:
    if node.get("scale", 1.0) != 1:
        raise Error(f"scale={node.get('scale')!r} is not supported")
    positions, length = node.tensor(1), node.shape()[-2]
    if len(node.shape(1)) < 2:  # The first position alone.
        positions = node.compute((1, length), lambda at, first: first(*[0] * first.ndim) + at[1], positions)
    heads = node.get("num_heads") or node.shape()[-1] // (2 * node.shape(2)[-1])
    return _rotate(node, [_rows(node, index, positions) for index in (2, 3)], heads)


@converter("TensorScatter")
def _tensor_scatter(node: Node) -> Value:
    shape, sizes, axis, mode = node.shape(), node.shape(1), node.axis(node.get("axis", -2)), node.get("mode", "linear")
    if mode not in ("linear", "circular"):
        raise Error(f"its mode {mode!r} is unknown")
    fits = axis > 0 and (*sizes[:axis], shape[axis], *sizes[axis + 1 :]) == shape
    if not fits or (node.has(2) and node.shape(2) != shape[:1]):
        raise Error(f"its update of shape {sizes}, or its write_indices, do not fit a cache of {shape} on axis {axis}")
    node.at_least(shape[axis] - sizes[axis], 0, "has an update that is longer than its cache")
    if 0 in sizes:
        return node.value(0)

    starts = node.tensor(2) if node.has(2) else node.emit(op.zeros(shape[:1], "int32"))
    bounds = [node.bounds(2, 0, shape[axis] - sizes[axis] + 1)] if mode == "linear" else []
    element = functools.partial(overwritten, axis=axis)
    return node.compute(shape, element, node.tensor(0), node.tensor(1), starts, bounds=bounds)
