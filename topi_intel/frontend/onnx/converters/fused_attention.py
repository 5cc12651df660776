"""ONNX Runtime's attention operators."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ....errors import Error
from ....ir import Bounds, dtype_of
from ....kernels.kv_cache import appended, rotate_and_append
from ....kernels.rope import Rotation
from ....shapes.sizes import below, is_open, larger, smaller
from ....shapes.symbolic import expression
from ..state import Cache
from ..structure import MICROSOFT, Form
from ..table import Node, Value, converter, value_shape
from .attention import Masks, after, attend, merge_heads, split_heads, transposed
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
    if node.get("unidirectional") and below(keys, past + queries + 1):
        masks.causal = past
    elif node.get("unidirectional") and queries != 1:
        # ONNX Runtime lets the last query see every key, which shows only where there are more keys than queries.
        shape = (1, 1, keys, queries)
        masks.seen.append(node.compute(shape, lambda at: tirx.any(at[2] <= at[3] + past, at[3] >= queries - 1)))
    if node.has(mask):
        shown, hidden = (node.scalar(x, "float32") for x in (0, node.get("mask_filter_value", -1e4)))
        masks.biases.append(transposed(node, node.emit(op.where(_padding(node, mask, batch, keys), shown, hidden))))
    masks.biases += [transposed(node, node.value(bias))] if node.has(bias) else []
    return merge_heads(attend(node, *tensors, masks))  # type: ignore[call-arg]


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


@converter("Attention", domain=MICROSOFT, form=Form(6, f"{_SHARED} qkv_hidden_sizes rotary_embedding_dim"))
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
        count = shape[3] if len(shape) == 5 else 0
        stacked = [node.apply("Gather", node.value(index), np.array(which), axis=3) for which in range(count)]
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
    """The cache in the input `past`, with `size` rows, and with new rows from each sequence's start on."""
    batch, heads, length, depth = value_shape(new)
    old = node.shape(past) if node.has(past) else (batch, heads, 0, depth)
    if old != (batch, heads, *old[2:3], depth):
        raise Error(f"its cache of shape {old} does not fit {batch} sentences with {heads} heads of {depth}")
    parts = {"new": new} if length != 0 else {}
    parts |= {"past": node.tensor(past)} if old[2] != 0 else {}
    if not parts:
        raise Error("it has neither new keys nor a cache")

    def element(at: Sequence[tirx.Var], starts: te.Tensor, *tensors: te.Tensor) -> tirx.Expr:
        return appended(at, starts, **{"past": None, "new": None, **dict(zip(parts, tensors, strict=True))})

    return node.compute((batch, heads, size, depth), element, starts, *parts.values())


def _rotated(node: Node, x: relax.Expr, starts: relax.Expr, total: int) -> relax.Expr:
    """Queries or new keys with their rotary positions, which count from `starts` unless position_ids are given."""
    (batch, _, length, _), queries = value_shape(x), node.shape()[1]

    def given(at: Sequence[tirx.Var], ids: te.Tensor) -> tirx.Expr:
        """A first prompt counts on from the very first id."""
        own = ids(at[0], tirx.min(at[1], node.shape(9)[1] - 1))
        return tirx.Select(expression(total - queries) > 0, own, ids(0, 0) + at[1].astype(str(ids.dtype)))

    if length == 0:
        return x
    if node.has(9):
        if len(node.shape(9)) != 2 or node.shape(9)[0] != batch or below(node.shape(9)[1], queries):
            raise Error(f"its position_ids of shape {node.shape(9)} do not fit {batch} sentences of {queries} tokens")
        positions = node.compute((batch, length), given, node.tensor(9))
    else:
        positions = node.compute((batch, length), lambda at, starts: starts(at[0]) + at[1], starts)
    rotation = {"interleaved": node.get("rotary_interleaved"), "rotary_embedding_dim": 2 * node.shape(7)[-1]}
    return node.apply("RotaryEmbedding", x, node.value(7), node.value(8), positions, **rotation)


def _grouped_masks(node: Node, lasts: relax.Expr, keys: int, total: int) -> Masks:
    (batch, queries, _), heads, window = node.shape(), node.get("num_heads"), node.get("local_window_size", -1)
    if not node.get("causal", 1) and window >= 0:
        raise Error("it has a local_window_size, but is not causal")

    def seen(at: Sequence[tirx.Var], lasts: te.Tensor) -> tirx.Expr:
        """A query in a prompt's padding sees what the last token does."""
        last = lasts(at[0])
        behind = (tirx.min(tirx.max(last + 1 - queries, 0) + at[3], last) if node.get("causal", 1) else last) - at[2]
        return tirx.all(behind >= 0, *[behind < window] * (window >= 0))

    masks = Masks([node.compute((batch, 1, keys, queries), seen, lasts)], may_hide_all=window == 0)
    if node.get("causal", 1):  # The mask hides these keys too, and a kernel can skip what it knows to be hidden.
        masks.causal = keys - queries
    if node.has(10):
        bias = transposed(node, node.value(10))
        *outer, covered, rows = value_shape(bias)
        node.at_least(covered - total, 0, "has an attention_bias that is shorter than its total_sequence_length")
        if covered != keys:  # The cache has rows past the total length, which no query sees.
            shape = (*outer, keys, rows)
            bias = node.compute(shape, lambda at, x: x(*at[:2], tirx.min(at[2], covered - 1), at[3]), bias)
        masks.biases.append(bias)
    if node.has(11):
        if node.shape(11) != (heads,):
            raise Error(f"its head_sink has the shape {node.shape(11)}, for {heads} heads")
        masks.sink = node.emit(op.astype(node.tensor(11), "float32"))
    elif node.get("smooth_softmax") == 1:
        masks.sink = node.as_tensor(np.zeros(heads, np.float32))
    return masks


def _in_place(
    node: Node, caches: Sequence[Cache], new: Sequence[relax.Expr], lasts: relax.Expr, limits: Bounds, keys: int
) -> list[relax.Expr]:
    """The queries, keys and values, where the caches are state. `new` is empty if the node's own inputs serve."""
    sources = [node.emit(merge_heads(node.emit(op.permute_dims(x, [0, 2, 1, 3])))) for x in new]
    sources = sources or [node.tensor(index) for index in range(3 if node.has(1) else 1)]
    rotation, tables = None, []
    if node.get("do_rotary") and not new:
        depth, tables = node.shape(3)[3], [node.tensor(7), node.tensor(8)]
        if len(node.shape(7)) != 2 or node.shape(8) != node.shape(7) or not 0 < 2 * node.shape(7)[1] <= depth:
            raise Error(f"its tables of shape {node.shape(7)} cannot turn heads of {depth}")
        positions, angles = node.shape(7)
        node.at_least(positions - node.shape()[1], 0, f"has rotary tables for only {positions} positions")
        rotation = Rotation(depth, 2 * angles, bool(node.get("rotary_interleaved")))
        limits = node.bounds(0, limits.low, smaller(limits.high, positions))
    pasts, heads = [cache.past for cache in caches], node.get("num_heads")
    query, *stored = rotate_and_append(node.builder, lasts, limits, pasts, sources, rotation, tables, heads, keys)
    for cache, present in zip(caches, stored, strict=True):
        cache.present = present
    return [query, *(node.emit(cache.view(cache.present)) for cache in caches)]


# The last four matter only with a quantised cache or with inputs past the twelfth, which are refused.
_GROUPED = """
    causal do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale smooth_softmax softcap
    k_quant_type v_quant_type k_norm_epsilon kv_cache_bit_width q_norm_epsilon qk_norm_epsilon
"""


@converter("GroupQueryAttention", domain=MICROSOFT, form=Form(12, _GROUPED))
def _group_query_attention(node: Node) -> list[relax.Expr]:
    if any(node.get(name, "NONE") != "NONE" for name in ("k_quant_type", "v_quant_type")):
        raise Error("its cache is quantised, which is not supported; export the model with a cache of floats")
    (batch, queries, width), (total,) = node.shape(), node.sizes(6)
    heads = [node.get("num_heads"), *[node.get("kv_num_heads")] * 2]
    if node.has(1):
        parts = list(map(node.tensor, range(3)))
    else:
        parts = _columns(node, node.value(0), [width // sum(heads) * count for count in heads])
    query, key, value = (split_heads(node, *pair) for pair in zip(parts, heads, strict=True))
    past, added = node.shape(3)[2] if node.has(3) else 0, value_shape(key)[2]
    node.at_least(total - queries, 0, "has a total_sequence_length below its number of queries")
    if added not in (0, queries):  # Layers that share another's cache add no keys.
        node.equal([added * (added - queries), 0], "must add a key for each query, or none")

    # Each sequence gives the position of its last key. A first prompt is padded on the right, and starts at zero.
    keys, lasts = larger(total, past), node.emit(op.reshape(node.tensor(5), (batch,)))
    if node.cache(node.optional(3)) and not is_open(past):  # State of a fixed size cannot grow.
        node.at_least(past - total, 0, f"has a cache of only {past} rows")
        keys = past
    limits = node.bounds(0, (queries - 1) * smaller(total - queries, 1), smaller(total, past + added))

    def starts(count: int) -> relax.Expr:
        return node.compute((batch,), lambda at, lasts: tirx.max(lasts(*at) + 1 - count, 0), lasts, bounds=[limits])

    caches = [cache for index in (3, 4) if (cache := node.cache(node.optional(index)))]
    depth = value_shape(query)[3]
    in_place = (
        len(caches) == 2
        and not is_open(depth)
        and all(
            node.shape(index) == (batch, heads[1], past, depth)
            and (value_shape(new), dtype_of(new)) == ((batch, heads[1], queries, depth), node.dtype(index))
            for index, new in ((3, key), (4, value))
        )
    )
    rotates_apart = node.get("do_rotary") and (node.has(9) or not in_place)
    if rotates_apart:
        query, key = _rotated(node, query, starts(queries), total), _rotated(node, key, starts(added), total)
    if in_place:
        query, key, value = _in_place(node, caches, [query, key, value] if rotates_apart else [], lasts, limits, keys)
    else:
        key, value = _written(node, 3, key, starts(added), keys), _written(node, 4, value, starts(added), keys)
    return [merge_heads(attend(node, query, key, value, _grouped_masks(node, lasts, keys, total))), key, value]
