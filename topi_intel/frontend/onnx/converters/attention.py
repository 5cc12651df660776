"""ONNX's Attention, and what ONNX Runtime's attention operators have in common with it."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ....errors import Error
from ....ir import dtype_of
from ....kernels.attention.emit import emit_attention, heads_first
from ....kernels.matching import Building
from ....shapes.sizes import below, is_open
from ....workloads import FLOATS
from ..table import Node, Value, converter, value_shape
from .shapes import joined


def split_heads(node: Node, x: relax.Expr, heads: int | None) -> relax.Expr:
    """(batch, length, heads × depth) as (batch, heads, length, depth). Four axes are that already."""
    shape = value_shape(x)
    if len(shape) == 4:
        return x
    if len(shape) != 3 or not heads or heads < 0 or shape[2] % heads:
        raise Error(f"a tensor of shape {shape} cannot be split into {heads or 'an unstated number of'} heads")
    return node.emit(op.permute_dims(op.reshape(x, (*shape[:2], heads, shape[2] // heads)), [0, 2, 1, 3]))


def merge_heads(result: relax.Expr) -> relax.Expr:
    """(batch, length, heads, depth) as (batch, length, heads × depth)."""
    batch, length, heads, depth = value_shape(result)
    return op.reshape(result, (batch, length, heads * depth))


def after(node: Node, past: Value | None, new: relax.Expr) -> relax.Expr:
    """A cache with new keys or values at its end."""
    if node.cache(past) is not None:
        return node.as_tensor(joined(node, [past, new], 2))
    return new if past is None else node.as_tensor(node.apply("Concat", past, new, axis=2))


def transposed(node: Node, mask: Value) -> relax.Expr:
    """A model's mask or bias, which broadcasts to (batch, heads, queries, keys), in the layout that `Masks` has."""
    given = value_shape(mask)
    if len(given) > 4:
        raise Error(f"its mask of shape {given} has more axes than its scores")
    batch, heads, queries, keys = shape = (1,) * (4 - len(given)) + given
    if isinstance(mask, np.ndarray):
        mask = mask if mask.dtype == bool else mask.astype(np.float32)
        return node.as_tensor(np.ascontiguousarray(mask.reshape(shape).swapaxes(2, 3)))
    mask = node.as_tensor(mask)
    mask = mask if dtype_of(mask) == "bool" else op.astype(mask, "float32")
    if 1 in (queries, keys):
        return node.emit(op.reshape(mask, (batch, heads, keys, queries)))
    # A formula, because layers with one mask then share its transpose. They would each repeat a `permute_dims`.
    return node.compute((batch, heads, keys, queries), lambda at, x: x(*at[:2], at[3], at[2]), op.reshape(mask, shape))


@dataclass
class Masks:
    """What changes the scores before the softmax. The tensors broadcast to (batch, heads, keys, queries)."""

    seen: list[relax.Expr] = field(default_factory=list)
    """True where a query sees a key."""
    biases: list[relax.Expr] = field(default_factory=list)
    causal: int | None = None
    """If given, query i sees only the keys up to i + `causal`."""
    sink: relax.Expr | None = None
    """For each head, one more score in the softmax."""
    may_hide_all: bool = False
    """Whether a query may see no key, and must then give zeros."""


def _with_shape(node: Node, x: relax.Expr, wanted: Sequence[int], broadcasts: bool = False) -> relax.Expr:
    """A tensor whose open sizes are written as the wanted ones. Each run checks that they are equal."""
    given = value_shape(x)
    shape = tuple(own if broadcasts and own == 1 else size for own, size in zip(given, wanted, strict=True))
    for own, size in zip(given, shape, strict=True):
        if own != size and not is_open(own, size):
            raise Error(f"an input of shape {given} does not fit the others, which call for {tuple(wanted)}")
        node.equal([own, size], "has inputs whose sizes disagree")
    return x if shape == given else node.emit(op.reshape(x, shape))


def _repeated(x: relax.Expr, heads: int) -> relax.Expr:
    """Each head of keys or values once for each query head of its group."""
    batch, own, *rest = value_shape(x)
    spread = op.broadcast_to(op.expand_dims(x, 2), (batch, own, heads // own, *rest))
    return x if own == heads else op.reshape(spread, (batch, heads, *rest))


def _scale(node: Node, query: relax.Expr) -> float:
    return float(node.get("scale") or value_shape(query)[3] ** -0.5)


def _stored_scores(node: Node, query: relax.Expr, key: relax.Expr, masks: Masks) -> list[relax.Expr]:
    """The scores when scaled, capped, masked and normalised, in float32. The attention kernel stores none of them."""
    (batch, heads, queries, _), keys = value_shape(query), value_shape(key)[2]
    number = functools.partial(node.scalar, dtype="float32")
    key = op.permute_dims(op.astype(_repeated(key, heads), "float32"), [0, 1, 3, 2])
    masked = capped = scaled = node.emit(op.matmul(op.astype(query, "float32"), key) * number(_scale(node, query)))
    if (cap := node.get("softcap", 0)) > 0:
        masked = capped = node.emit(op.tanh(scaled / number(cap)) * number(cap))
    seen = [op.permute_dims(each, [0, 1, 3, 2]) for each in masks.seen]
    if masks.causal is not None:
        seen.append(node.compute((queries, keys), lambda at: at[1] <= at[0] + masks.causal))
    for each in seen:
        masked = node.emit(op.where(each, masked, number(-math.inf)))
    for bias in masks.biases:
        masked = node.emit(op.add(masked, op.permute_dims(bias, [0, 1, 3, 2])))
    if masks.sink is None:
        probabilities = op.nn.softmax(masked, -1)
    else:
        sinks = op.broadcast_to(op.reshape(masks.sink, (heads, 1, 1)), (batch, heads, queries, 1))
        probabilities = op.strided_slice(op.nn.softmax(op.concat([masked, sinks], 3), -1), [3], [0], [keys])
    if masks.may_hide_all:
        shown = op.sum(op.astype(op.logical_not(op.equal(masked, number(-math.inf))), "float32"), [3], keepdims=True)
        probabilities = op.where(op.equal(shown, number(0)), number(0), probabilities)
    return [scaled, capped, masked, node.emit(probabilities)]


def attend(node: Node, query: relax.Expr, key: relax.Expr, value: relax.Expr, masks: Masks) -> relax.Expr:
    """The result as (batch, queries, heads, depth), from tensors of (batch, heads, length, depth)."""
    (batch, heads, queries, depth), (_, groups, keys, _), dtype = value_shape(query), value_shape(key), dtype_of(query)
    if heads % groups:
        raise Error(f"its {heads} query heads cannot share {groups} key heads")
    key = _with_shape(node, key, (batch, groups, keys, depth))
    value = _with_shape(node, value, (batch, groups, keys, value_shape(value)[3]))
    for tensors in (masks.seen, masks.biases):
        tensors[:] = [_with_shape(node, x, (batch, heads, keys, queries), broadcasts=True) for x in tensors]
    if 0 in (batch, queries, keys):
        return node.emit(op.zeros((batch, queries, heads, value_shape(value)[3]), dtype))

    operands = [x if dtype in FLOATS else node.emit(op.astype(x, "float32")) for x in (query, key, value)]
    mask, bias = (
        node.as_tensor(functools.reduce(join, tensors)) if tensors else None
        for join, tensors in ((op.logical_and, masks.seen), (op.add, masks.biases))
    )
    fields = dict(scale=_scale(node, query), softcap=max(node.get("softcap", 0.0), 0.0), causal=masks.causal)
    fields |= dict(mask=mask, bias=bias, sink=masks.sink, zeros_if_unseen=masks.may_hide_all)
    with contextlib.suppress(Error):  # No template takes an open depth, or an open number of heads.
        return node.emit(op.astype(emit_attention(Building(node.builder), *operands, **fields), dtype))
    result = op.matmul(_stored_scores(node, query, key, masks)[-1], op.astype(_repeated(value, heads), "float32"))
    return node.emit(op.astype(op.permute_dims(result, [0, 2, 1, 3]), dtype))


def _add_given_mask(node: Node, keys: int, masks: Masks) -> None:
    """One that is shorter than the keys hides the rest."""
    mask, is_bool = node.value(3), node.dtype(3) == "bool"
    if node.shape(3) and below(0, missing := keys - node.shape(3)[-1]):
        fill = np.array(False) if is_bool else np.array(-math.inf, node.dtype(3))
        mask = node.apply("Pad", mask, np.array([0, missing]), fill, np.array([-1]))
    (masks.seen if is_bool else masks.biases).append(transposed(node, mask))
    # A constant that shows each query its first key leaves it one under a causal mask too.
    shown = np.atleast_1d(mask if is_bool else mask > -math.inf) if isinstance(mask, np.ndarray) else np.zeros(1, bool)
    masks.may_hide_all |= not (shown.any(-1) if masks.causal is None else shown[..., 0]).all()


@converter("Attention")
def _attention(node: Node) -> list[relax.Expr | None]:
    query = split_heads(node, node.tensor(0), node.get("q_num_heads"))
    key, value = (
        after(node, node.optional(past), split_heads(node, node.tensor(index), node.get("kv_num_heads")))
        for index, past in ((1, 4), (2, 5))
    )
    (batch, _, queries, _), keys = value_shape(query), value_shape(key)[2]
    left, right = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    if node.has(4) != node.has(5) or (node.has(4) and node.has(6)) or min(left, right) < -1:
        raise Error("it must have both past inputs or nonpad_kv_seqlen, not a mix, and no window size below -1")
    if not 0 <= (mode := node.get("qk_matmul_output_mode", 0)) <= 3:
        raise Error(f"its qk_matmul_output_mode {mode} is unknown")

    def within(at: Sequence[tirx.Var], lengths: te.Tensor) -> tirx.Expr:
        """In a cache of fixed size, the queries are the last of the keys that are in use."""
        ahead = at[2] - (at[3] + lengths(at[0]) - queries)
        return tirx.all(at[2] < lengths(at[0]), *[ahead <= right] * (right >= 0), *[-ahead <= left] * (left >= 0))

    if node.has(6):
        masks = Masks([node.compute((batch, 1, keys, queries), within, node.tensor(6))], may_hide_all=True)
    else:
        past = node.shape(4)[2] if node.has(4) else 0
        masks = Masks(causal=past + right if right >= 0 else None, may_hide_all=left >= 0)
        if left >= 0:
            masks.seen.append(node.compute((1, 1, keys, queries), lambda at: at[3] + past - at[2] <= left))
    if node.has(3):
        _add_given_mask(node, keys, masks)
    result = attend(node, query, key, value, masks)
    scores = op.astype(_stored_scores(node, query, key, masks)[mode], node.dtype()) if node.wants(3) else None
    return [
        heads_first(Building(node.builder), result) if len(node.shape()) == 4 else merge_heads(result),
        key,
        value,
        scores,
    ]
