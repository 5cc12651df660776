"""Attention, written as the plain operators in which the compiler finds it again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ....errors import Error
from ....ir import dtype_of
from ....shapes.sizes import is_open
from ..table import Node, Value, converter, value_shape


def split_heads(node: Node, x: relax.Expr, heads: int | None) -> relax.Expr:
    """(batch, length, heads × depth) as (batch, heads, length, depth). Four axes are that already."""
    shape = value_shape(x)
    if len(shape) == 4:
        return x
    if len(shape) != 3 or not heads or heads < 0 or shape[2] % heads:
        raise Error(f"a tensor of shape {shape} cannot be split into {heads or 'an unstated number of'} heads")
    return node.emit(op.permute_dims(op.reshape(x, (*shape[:2], heads, shape[2] // heads)), [0, 2, 1, 3]))


def merge_heads(x: relax.Expr) -> relax.Expr:
    batch, heads, length, depth = value_shape(x)
    return op.reshape(op.permute_dims(x, [0, 2, 1, 3]), (batch, length, heads * depth))


def after(node: Node, past: Value | None, new: relax.Expr) -> relax.Expr:
    """A cache with new keys or values at its end."""
    return new if past is None else node.as_tensor(node.apply("Concat", past, new, axis=2))


def _repeated(node: Node, x: relax.Expr, heads: int) -> relax.Expr:
    """Each head of keys or values once for each query head of its group."""
    batch, own, *rest = value_shape(x)
    if heads % own:
        raise Error(f"its {heads} query heads cannot share {own} key heads")
    spread = op.broadcast_to(op.expand_dims(x, 2), (batch, own, heads // own, *rest))
    return x if own == heads else node.emit(op.reshape(spread, (batch, heads, *rest)))


def _in_band(ahead: tirx.Expr, left: int, right: int) -> tirx.Expr:
    return tirx.all(True, *[ahead <= right] * (right >= 0), *[-ahead <= left] * (left >= 0))


@dataclass
class Masks:
    """Each broadcasts to the scores: where a query sees a key, and what is added."""

    seen: list[relax.Expr] = field(default_factory=list)
    biases: list[relax.Expr] = field(default_factory=list)
    may_hide_all: bool = False
    """Whether a query may see no key, and must then give zeros."""

    def add_band(self, node: Node, queries: int, keys: int, offset: int, left: int = -1, right: int = 0) -> None:
        """Query i stands at key i + `offset`, and sees so many keys to each side, or all for -1."""
        if is_open(queries, keys, offset):
            self.seen.append(node.compute((queries, keys), lambda at: _in_band(at[1] - at[0] - offset, left, right)))
            self.may_hide_all |= left >= 0
            return
        band = np.tri(queries, keys, offset + right if right >= 0 else keys, bool)
        band &= ~np.tri(queries, keys, offset - left - 1, bool) if left >= 0 else True
        self.may_hide_all |= not band.any(axis=1).all()
        if not band.all():
            self.seen.append(node.as_tensor(band))


def attend(node: Node, query: relax.Expr, key: relax.Expr, value: relax.Expr, masks: Masks) -> list[relax.Expr]:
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


def _given_mask(node: Node, keys: int, masks: Masks) -> None:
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
    query = split_heads(node, node.tensor(0), node.get("q_num_heads"))
    key, value = (
        after(node, node.optional(past), split_heads(node, node.tensor(index), node.get("kv_num_heads")))
        for index, past in ((1, 4), (2, 5))
    )
    (batch, _, queries, _), keys, masks = value_shape(query), value_shape(key)[2], Masks()
    left, right = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    if node.has(4) != node.has(5) or (node.has(4) and node.has(6)) or min(left, right) < -1:
        raise Error("it must have both past inputs or nonpad_kv_seqlen, not a mix, and no window size below -1")

    def within(at: Sequence[tirx.Var], lengths: te.Tensor) -> tirx.Expr:
        """In a cache of fixed size, the queries are the last of the keys that are in use."""
        ahead = at[3] - (at[2] + lengths(at[0]) - queries)
        return tirx.all(at[3] < lengths(at[0]), _in_band(ahead, left, right))

    if node.has(6):
        masks = Masks([node.compute((batch, 1, queries, keys), within, node.tensor(6))], may_hide_all=True)
    elif max(left, right) >= 0:
        masks.add_band(node, queries, keys, node.shape(4)[2] if node.has(4) else 0, left, right)
    if node.has(3):
        _given_mask(node, keys, masks)
    *scores, result = attend(node, query, key, value, masks)
    if not 0 <= (mode := node.get("qk_matmul_output_mode", 0)) < len(scores):
        raise Error(f"its qk_matmul_output_mode {mode} is unknown")
    return [result if len(node.shape()) == 4 else merge_heads(result), key, value, scores[mode]]
