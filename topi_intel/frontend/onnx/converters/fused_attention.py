"""ONNX Runtime's attention operators."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ....errors import Error
from ....ir import dtype_of
from ....shapes.sizes import larger, smaller
from ..structure import MICROSOFT, Form
from ..table import Node, Value, converter, value_shape
from .attention import Masks, after, attend, merge_heads, split_heads
from .fused_quantized import scaled_product


def _padding(node: Node, index: int, batch: int, keys: int) -> relax.Expr:
    """Where ONNX Runtime's mask lets a key be seen. It is raw, or each sentence's end, or the ends and the starts."""
    shape, mask = node.shape(index), node.tensor(index)
    if shape in ((batch,), (2 * batch,)):

        def inside(at: Sequence[tirx.Var], ends: te.Tensor) -> tirx.Expr:
            return tirx.all(at[3] < ends(at[0]), at[3] >= (0 if shape[0] == batch else ends(batch + at[0])))

        return node.compute((batch, 1, 1, keys), inside, mask)
    if len(shape) not in (2, 3) or shape[0] not in (1, batch) or shape[-1] not in (1, keys):
        raise Error(f"its mask of shape {shape} is not supported, for {batch} sentences of {keys} keys")
    return op.greater(op.reshape(mask, (shape[0], 1, -1, shape[-1])), node.scalar(0, node.dtype(index)))


def _attend_as_onnx_runtime(node: Node, tensors: Sequence[relax.Expr], past: int, mask: int, bias: int) -> relax.Expr:
    """`mask` and `bias` are those inputs' positions, and `past` is the cache's length."""
    (batch, _, queries, _), keys, masks = value_shape(tensors[0]), value_shape(tensors[1])[2], Masks()
    if node.get("unidirectional"):
        masks.add_band(node, queries, keys, past)
    if node.has(mask):
        dtype = dtype_of(tensors[0])
        hidden = node.scalar(max(node.get("mask_filter_value", -1e4), float(np.finfo(dtype).min)), dtype)
        masks.biases.append(node.emit(op.where(_padding(node, mask, batch, keys), node.scalar(0, dtype), hidden)))
    masks.biases += [node.tensor(bias)] if node.has(bias) else []
    return merge_heads(attend(node, *tensors, masks)[-1])  # type: ignore[call-arg]


def _columns(node: Node, x: Value, sizes: Sequence[int]) -> list[relax.Expr]:
    return list(map(node.as_tensor, node.apply("Split", x, np.array(sizes), outputs=len(sizes), axis=-1)))


_SHARED = "num_heads mask_filter_value scale unidirectional"


def _attend_packed(node: Node, together: relax.Expr, mask: int, past: int, bias: int) -> list[relax.Expr]:
    """`together` has the query, the key and the value side by side. The rest are positions of inputs."""
    together = node.emit(op.add(together, node.tensor(2)) if node.has(2) else together)
    parts = _columns(node, together, node.get("qkv_hidden_sizes") or [node.shape(1)[1] // 3] * 3)
    query, *cached = (split_heads(node, part, node.get("num_heads")) for part in parts)
    if node.has(past):
        cached = [after(node, node.apply("Gather", node.value(past), np.array(i)), x) for i, x in enumerate(cached)]
    result = _attend_as_onnx_runtime(node, [query, *cached], node.shape(past)[3] if node.has(past) else 0, mask, bias)
    return [result, op.concat([op.expand_dims(x, 0) for x in cached])] if node.wants(1) else [result]


@converter("Attention", domain=MICROSOFT, form=Form(6, f"{_SHARED} qkv_hidden_sizes"))
def _packed_attention(node: Node) -> list[relax.Expr]:
    return _attend_packed(node, op.matmul(node.tensor(0), node.tensor(1)), mask=3, past=4, bias=5)


@converter("QAttention", domain=MICROSOFT, form=Form(9, _SHARED))
def _quantized_attention(node: Node) -> list[relax.Expr]:
    return _attend_packed(node, scaled_product(node, *map(node.optional, (0, 1, 3, 4, 6, 7))), mask=5, past=8, bias=9)


@converter("MultiHeadAttention", domain=MICROSOFT, form=Form(8, _SHARED))
def _multi_head_attention(node: Node) -> list[relax.Expr]:
    parts = []
    for index in (index for index in range(3) if node.has(index)):
        # Five axes are (batch, length, heads, tensors, depth).
        shape = node.shape(index)
        places = np.arange(shape[3] if len(shape) == 5 else 0)
        stacked = [node.apply("Gather", node.value(index), np.array(place), axis=3) for place in places]
        parts += [node.emit(op.reshape(node.as_tensor(x), (*shape[:2], -1))) for x in stacked] or [node.tensor(index)]
    if len(parts) != 3:
        raise Error(f"its inputs hold {len(parts)} tensors, not a query, a key and a value")
    if node.has(3):
        sizes = [shape[-1] * (shape[1] if len(shape) == 4 else 1) for shape in map(value_shape, parts)]
        # Keys and values that are split into heads already have their bias.
        pairs = zip(parts, _columns(node, node.value(3), sizes), strict=True)
        parts = [x if x.ty.ndim == 4 else node.emit(op.add(x, bias)) for x, bias in pairs]
    query, *cached = (split_heads(node, part, node.get("num_heads")) for part in parts)
    cached = [after(node, node.optional(i), x) for i, x in enumerate(cached, 6)]
    past = node.shape(6)[2] if node.has(6) else 0
    return [_attend_as_onnx_runtime(node, [query, *cached], past, mask=4, bias=5), *cached]


def _written(node: Node, past: int, new: relax.Expr, starts: relax.Expr, size: int) -> relax.Expr:
    """A cache of `size` places: each sentence's past up to its start, then what is new, and then zeros."""
    batch, heads, length, depth = value_shape(new)
    old = node.shape(past) if node.has(past) else (batch, heads, 0, depth)
    if old != (batch, heads, *old[2:3], depth):
        raise Error(f"its cache of shape {old} does not fit {batch} sentences with {heads} heads of {depth}")

    def element(at: Sequence[tirx.Var], new: te.Tensor, starts: te.Tensor, *olds: te.Tensor) -> tirx.Expr:
        step, zero = at[2] - starts(at[0]), tirx.const(0, node.dtype())
        value = tirx.Select(step < length, new(*at[:2], tirx.max(tirx.min(step, length - 1), 0), at[3]), zero)
        return tirx.Select(step < 0, olds[0](*at[:2], tirx.min(at[2], old[2] - 1), at[3]) if olds else zero, value)

    return node.compute((batch, heads, size, depth), element, new, starts, *([node.tensor(past)] if old[2] else []))


_GROUPED = "causal do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale smooth_softmax softcap"


@converter("GroupQueryAttention", domain=MICROSOFT, form=Form(11, _GROUPED))
def _group_query_attention(node: Node) -> list[relax.Expr]:
    if node.get("smooth_softmax") == 1 or not node.get("causal", 1):
        raise Error("it is supported only as causal attention, without smooth_softmax")
    (batch, queries, width), (total,) = node.shape(), node.sizes(6)
    heads = [node.get("num_heads"), *[node.get("kv_num_heads")] * 2]
    if node.has(1):
        parts = list(map(node.tensor, range(3)))
    else:
        parts = _columns(node, node.value(0), [width // sum(heads) * count for count in heads])
    query, key, value = (split_heads(node, *pair) for pair in zip(parts, heads, strict=True))
    past = node.shape(3)[2] if node.has(3) else 0
    node.at_least(total - queries, 0, "has a total_sequence_length below its number of queries")

    # Each sentence gives the place of its last key. A first prompt is padded on the right, and starts at zero.
    def start(at: Sequence[tirx.Var], lasts: te.Tensor) -> tirx.Expr:
        return tirx.max(lasts(*at) + 1 - queries, 0)

    keys, lasts = larger(total, past), node.emit(op.reshape(node.tensor(5), (batch,)))
    limits = (queries - 1) * smaller(total - queries, 1), smaller(total, past + queries)
    starts = node.compute((batch,), start, lasts, bounds=[node.bounds(0, *limits)])
    if node.get("do_rotary"):
        steps = node.compute((batch, queries), lambda at, starts: starts(at[0]) + at[1], starts)
        tables = node.value(7), node.value(8), node.value(9) if node.has(9) else steps
        turns = {"interleaved": node.get("rotary_interleaved"), "rotary_embedding_dim": 2 * node.shape(7)[-1]}
        query, key = (node.apply("RotaryEmbedding", x, *tables, **turns) for x in (query, key))
    key, value = _written(node, 3, key, starts, keys), _written(node, 4, value, starts, keys)

    def seen(at: Sequence[tirx.Var], starts: te.Tensor) -> tirx.Expr:
        behind, window = starts(at[0]) + at[2] - at[3], node.get("local_window_size", -1)
        return tirx.all(behind >= 0, *[behind < window] * (window > 0))

    masks = Masks([node.compute((batch, 1, queries, keys), seen, starts)], [node.tensor(10)] if node.has(10) else [])
    return [merge_heads(attend(node, query, key, value, masks)[-1]), key, value]
