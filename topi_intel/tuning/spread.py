"""The network that `tune` takes when it is given none: one layer of each common kind and size."""

from __future__ import annotations

import math

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

_TOKENS, _WIDTH, _HEADS = 128, 384, 6
_CONVOLUTIONS = (
    # Outputs, window, stride, and whether it is depthwise. They follow a first layer and a pool, from 56×56 to 7×7.
    (64, 3, 1, False),
    (144, 1, 1, False),
    (144, 3, 2, True),
    (128, 1, 1, False),
    (128, 3, 1, False),
    (256, 3, 2, False),
    (256, 3, 1, False),
    (1024, 1, 1, False),
    (256, 1, 1, False),
    (256, 3, 1, True),
    (512, 1, 2, False),
    (512, 3, 1, False),
)


def _weight(*shape: int) -> relax.Constant:
    """Scaled so that activations stay near 1."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return relax.const(values / np.float32(math.sqrt(math.prod(shape[1:]))))


def _classifier(image: relax.Expr) -> relax.Expr:
    x = op.nn.relu(op.nn.conv2d(image, _weight(64, 3, 7, 7), strides=2, padding=3))
    x, channels = op.nn.max_pool2d(x, 3, strides=2, padding=1), 64
    for outputs, window, stride, depthwise in _CONVOLUTIONS:
        groups = channels if depthwise else 1
        weight = _weight(outputs, channels // groups, window, window)
        x, channels = op.nn.relu(op.nn.conv2d(x, weight, strides=stride, padding=window // 2, groups=groups)), outputs
    return op.nn.softmax(op.linear(op.mean(x, [2, 3]), _weight(1000, channels)))


def _transformer(tokens: relax.Expr) -> relax.Expr:
    x = op.nn.layer_norm(tokens, _weight(_WIDTH), _weight(_WIDTH), axes=-1)
    heads = op.reshape(op.linear(x, _weight(_WIDTH, _WIDTH)), (1, _TOKENS, _HEADS, _WIDTH // _HEADS))
    x = op.reshape(op.nn.attention(heads, heads, heads), (1, _TOKENS, _WIDTH))
    return op.linear(op.nn.relu(op.linear(x, _weight(4 * _WIDTH, _WIDTH))), _weight(_WIDTH, 4 * _WIDTH))


def spread() -> tvm.IRModule:
    """An image classifier's layers, and beside them a transformer's."""
    image = relax.Var("image", relax.TensorType((1, 3, 224, 224), "float32"))
    tokens = relax.Var("tokens", relax.TensorType((1, _TOKENS, _WIDTH), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [image, tokens]):
        builder.emit_func_output([builder.emit(_classifier(image)), builder.emit(_transformer(tokens))])
    return builder.get()
