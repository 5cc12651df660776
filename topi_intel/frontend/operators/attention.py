"""Attention, written as the plain operators in which the compiler finds it again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ...errors import Error
from ...ir import dtype_of
from ..onnx_graph import MICROSOFT, Form
from ..table import Node, Value, converter, value_shape


def _split_heads(node: Node, x: relax.Expr, heads: int | None) -> relax.Expr:
    """(batch, length, heads × depth) as (batch, heads, length, depth). Four axes are that already."""
    shape = value_shape(x)
    if len(shape) == 4:
        return x
    if len(shape) != 3 or not heads or heads < 0 or shape[2] % heads:
        raise Error(f"a tensor of shape {shape} cannot be split into {heads or 'an unstated number of'} heads")
    return node.emit(op.permute_dims(op.reshape(x, (*shape[:2], heads, shape[2] // heads)), [0, 2, 1, 3]))


def _merge_heads(x: relax.Expr) -> relax.Expr:
    batch, heads, length, depth = value_shape(x)
    return op.reshape(op.permute_dims(x, [0, 2, 1, 3]), (batch, length, heads * depth))


def _after(node: Node, past: Value | None, new: relax.Expr) -> relax.Expr:
    """A cache with new keys or values at its end."""
    return new if past is None else node.as_tensor(node.apply("Concat", past, new, axis=2))


def _repeated(node: Node, x: relax.Expr, heads: int) -> relax.Expr:
    """Each head of keys or values once for each query head of its group."""
    batch, own, *rest = value_shape(x)
    if heads % own:
        raise Error(f"its {heads} query heads cannot share {own} key heads")
    spread = op.broadcast_to(op.expand_dims(x, 2), (batch, own, heads // own, *rest))
    return x if own == heads else node.emit(op.reshape(spread, (batch, heads, *rest)))


@dataclass
class _Masks:
    """Each broadcasts to the scores: where a query sees a key, and what is added."""

    seen: list[relax.Expr] = field(default_factory=list)
    biases: list[relax.Expr] = field(default_factory=list)
    may_hide_all: bool = False
    """Whether a query may see no key, and must then give zeros."""

    def add_band(self, node: Node, queries: int, keys: int, offset: int, left: int = -1, right: int = 0) -> None:
        """Query i stands at key i + `offset`, and sees so many keys to each side, or all for -1."""
        band = np.tri(queries, keys, offset + right if right >= 0 else keys, bool)
        band &= ~np.tri(queries, keys, offset - left - 1, bool) if left >= 0 else True
        self.may_hide_all |= not band.any(axis=1).all()
        if not band.all():
            self.seen.append(node.as_tensor(band))


def _attend(node: Node, query: relax.Expr, key: relax.Expr, value: relax.Expr, masks: _Masks) -> list[relax.Expr]:
    """The scores when scaled, capped, masked and normalised, and then the result."""
    _, heads, _, depth = value_shape(query)
    key, value, dtype = _repeated(node, key, heads), _repeated(node, value, heads), dtype_of(query)
    scale, cap = node.scalar(node.get("scale") or depth**-0.5, dtype), node.scalar(node.get("softcap", 0), dtype)
    scaled = node.emit(op.multiply(op.matmul(query, op.permute_dims(key, [0, 1, 3, 2])), scale))
    masked = capped = node.emit(op.tanh(scaled / cap) * cap) if node.get("softcap", 0) > 0 else scaled
    for seen in masks.seen:
        masked = node.emit(op.where(seen, masked, node.scalar(-math.inf, dtype)))
    for bias in masks.biases:
        masked = node.emit(op.add(masked, op.astype(bias, dtype)))
    if value_shape(masked) != value_shape(scaled):
        raise Error(f"its mask does not broadcast to its scores, of shape {value_shape(scaled)}")
    shares = node.emit(op.nn.softmax(masked, -1))
    if masks.may_hide_all:
        shares = node.emit(op.where(op.isnan(shares), node.scalar(0, dtype), shares))
    result = node.emit(op.astype(op.matmul(op.astype(shares, dtype_of(value)), value), dtype))
    return [scaled, capped, masked, shares, result]


def _given_mask(node: Node, keys: int, masks: _Masks) -> None:
    """One that is shorter than the keys hides the rest."""
    mask, is_bool = node.value(3), node.dtype(3) == "bool"
    if node.shape(3) and (missing := keys - node.shape(3)[-1]) > 0:
        fill = np.array(False) if is_bool else np.array(-math.inf, node.dtype(3))
        mask = node.apply("Pad", mask, np.array([0, missing]), fill, np.array([-1]))
    (masks.seen if is_bool else masks.biases).append(node.as_tensor(mask))
    hides = not isinstance(mask, np.ndarray) or not np.atleast_1d(mask if is_bool else mask > -math.inf).any(-1).all()
    masks.may_hide_all |= hides or len(masks.seen) + len(masks.biases) > 1


@converter("Attention")
def _attention(node: Node) -> list[relax.Expr]:
    query = _split_heads(node, node.tensor(0), node.get("q_num_heads"))
    key, value = (
        _after(
            node,
            node.inputs[past] if node.has(past) else None,
            _split_heads(node, node.tensor(index), node.get("kv_num_heads")),
        )
        for index, past in ((1, 4), (2, 5))
    )
    (batch, _, queries, _), keys, masks = value_shape(query), value_shape(key)[2], _Masks()
    left, right = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    if node.has(4) != node.has(5) or (node.has(4) and node.has(6)) or min(left, right) < -1:
        raise Error("it must have both past inputs or nonpad_kv_seqlen, not a mix, and no window size below -1")

    def within(at: Sequence[tirx.Var], lengths: te.Tensor) -> tirx.Expr:
        """In a cache of fixed size, the queries are the last of the keys that are in use."""
        ahead = at[3] - (at[2] + lengths(at[0]) - queries)
        return tirx.all(at[3] < lengths(at[0]), *[ahead <= right] * (right >= 0), *[-ahead <= left] * (left >= 0))

    if node.has(6):
        masks = _Masks([node.compute((batch, 1, queries, keys), within, node.tensor(6))], may_hide_all=True)
    elif max(left, right) >= 0:
        masks.add_band(node, queries, keys, node.shape(4)[2] if node.has(4) else 0, left, right)
    if node.has(3):
        _given_mask(node, keys, masks)
    *scores, result = _attend(node, query, key, value, masks)
    if not 0 <= (mode := node.get("qk_matmul_output_mode", 0)) < len(scores):
        raise Error(f"its qk_matmul_output_mode {mode} is unknown")
    return [result if len(node.shape()) == 4 else _merge_heads(result), key, value, scores[mode]]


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
    (batch, _, queries, _), keys, masks = value_shape(tensors[0]), value_shape(tensors[1])[2], _Masks()
    if node.get("unidirectional"):
        masks.add_band(node, queries, keys, past)
    if node.has(mask):
        hidden = node.scalar(max(node.get("mask_filter_value", -1e4), float(np.finfo(node.dtype()).min)))
        masks.biases.append(node.emit(op.where(_padding(node, mask, batch, keys), node.scalar(0), hidden)))
    masks.biases += [node.tensor(bias)] if node.has(bias) else []
    return _merge_heads(_attend(node, *tensors, masks)[-1])  # type: ignore[call-arg]


def _columns(node: Node, x: Value, sizes: Sequence[int]) -> list[relax.Expr]:
    return list(map(node.as_tensor, node.apply("Split", x, np.array(sizes), outputs=len(sizes), axis=-1)))


_SHARED = "num_heads mask_filter_value scale unidirectional"


@converter("Attention", domain=MICROSOFT, form=Form(6, f"{_SHARED} qkv_hidden_sizes"))
def _packed_attention(node: Node) -> list[relax.Expr]:
    together = node.emit(op.matmul(node.tensor(0), node.tensor(1)))
    together = node.emit(op.add(together, node.tensor(2))) if node.has(2) else together
    parts = _columns(node, together, node.get("qkv_hidden_sizes") or [node.shape(1)[1] // 3] * 3)
    query, *cached = (_split_heads(node, part, node.get("num_heads")) for part in parts)
    if node.has(4):
        cached = [_after(node, node.apply("Gather", node.value(4), np.array(i)), x) for i, x in enumerate(cached)]
    result = _attend_as_onnx_runtime(node, [query, *cached], node.shape(4)[3] if node.has(4) else 0, mask=3, bias=5)
    return [result, op.concat([op.expand_dims(x, 0) for x in cached])] if node.wants(1) else [result]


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
    query, *cached = (_split_heads(node, part, node.get("num_heads")) for part in parts)
    cached = [_after(node, node.inputs[i] if node.has(i) else None, x) for i, x in enumerate(cached, 6)]
    past = node.shape(6)[2] if node.has(6) else 0
    return [_attend_as_onnx_runtime(node, [query, *cached], past, mask=4, bias=5), *cached]
