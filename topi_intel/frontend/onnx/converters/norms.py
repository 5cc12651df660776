"""Normalisations by the data's own statistics.

They are computed in float32, and the variance from the centred data: E[x²] - E[x]² cancels where the mean is large.
"""

import math
from collections.abc import Sequence

from tvm import relax
from tvm.relax import op

from ....errors import Error
from ....kernels.matching import Building
from ....kernels.reduce.match_norm import emit_norm
from ..table import Node, converter


def _wide(node: Node, index: int) -> relax.Expr:
    x = node.tensor(index)
    return x if node.dtype(index) == "float32" else node.emit(op.astype(x, "float32"))


def _centre(node: Node, x: relax.Expr, axes: Sequence[int]) -> tuple[relax.Expr, relax.Expr]:
    """The data less its mean, and that mean."""
    mean = node.emit(op.mean(x, list(axes), keepdims=True))
    return node.emit(op.subtract(x, mean)), mean


def _inverse_deviation(node: Node, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    square = op.mean(op.multiply(x, x), list(axes), keepdims=True)
    return node.emit(op.rsqrt(op.add(square, node.scalar(node.get("epsilon", 1e-5), "float32"))))


def _normalised(node: Node, x: relax.Expr, axes: Sequence[int], kind: str) -> relax.Expr:
    """The `Norm` workload, or plain operators for the shapes that it does not take, such as an empty one."""
    epsilon = float(node.get("epsilon", 1e-5))
    if (result := emit_norm(Building(node.builder), x, tuple(axes), kind=kind, epsilon=epsilon)) is not None:
        return result
    x = _centre(node, x, axes)[0] if kind == "layer" else x
    return node.emit(x * _inverse_deviation(node, x, axes))


def _trailing_axes(node: Node) -> range:
    return range(node.axis(node.get("axis", -1)), len(node.shape()))


@converter("LayerNormalization")
def _layer_norm(node: Node) -> list[relax.Expr]:
    x, axes = _wide(node, 0), _trailing_axes(node)
    result = _normalised(node, x, axes, "layer") * _wide(node, 1)
    results = [op.astype(result + _wide(node, 2) if node.has(2) else result, node.dtype())]
    if node.wants(1) or node.wants(2):
        centred, mean = _centre(node, x, axes)
        results += [mean, _inverse_deviation(node, centred, axes)]
    return results


@converter("RMSNormalization")
def _rms_norm(node: Node) -> relax.Expr:
    return op.astype(_normalised(node, _wide(node, 0), _trailing_axes(node), "rms") * _wide(node, 1), node.dtype(1))


@converter("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> relax.Expr:
    shape, x = node.shape(), _wide(node, 0)
    groups = node.get("num_groups", shape[1])
    if groups < 1 or shape[1] % groups:
        raise Error(f"{groups} groups do not divide {shape[1]} channels")
    axes = range(2, len(shape))
    if groups != shape[1] or not axes:
        x, axes = node.emit(op.reshape(x, (shape[0], groups, math.prod(shape[1:]) // groups))), range(2, 3)
    result = op.reshape(_normalised(node, x, axes, "layer"), shape)

    def per_channel(index: int) -> relax.Expr:
        vector = _wide(node, index)
        if node.shape(index) == (groups,):  # As in GroupNormalization before opset 21.
            vector = op.broadcast_to(op.reshape(vector, (groups, 1)), (groups, shape[1] // groups))
        return op.reshape(vector, (1, shape[1], *[1] * (len(shape) - 2)))

    return op.astype(op.add(op.multiply(result, per_channel(1)), per_channel(2)), node.dtype())


@converter("MeanVarianceNormalization")
def _standardise(node: Node) -> relax.Expr:
    axes = [node.axis(axis) for axis in node.get("axes", (0, 2, 3))]
    centred, _ = _centre(node, _wide(node, 0), axes)
    deviation = op.sqrt(op.mean(centred * centred, axes, keepdims=True))
    return op.astype(centred / op.add(deviation, node.scalar(node.get("epsilon", 1e-9), "float32")), node.dtype())


@converter("LpNormalization")
def _lp_norm(node: Node) -> relax.Expr:
    x, axis = node.tensor(0), node.axis(node.get("axis", -1))
    kind = "l1" if node.get("p", 2) == 1 else "l2"
    if (result := emit_norm(Building(node.builder), x, (axis,), kind=kind, epsilon=0.0, keeps_zeros=True)) is not None:
        return result
    if kind == "l1":
        norm = node.emit(op.sum(op.abs(x), [axis], keepdims=True))
    else:
        norm = node.emit(op.sqrt(op.sum(op.multiply(x, x), [axis], keepdims=True)))
    return op.where(op.equal(norm, node.scalar(0)), node.scalar(0), op.divide(x, norm))
