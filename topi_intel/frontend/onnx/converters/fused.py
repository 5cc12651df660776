"""What ONNX Runtime's optimiser writes in the place of several operators, taken apart again."""

from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax import op

from ....errors import Error
from ..structure import MICROSOFT, Form
from ..table import CONVERTERS, Node, Value, converter
from .gathers import indexer

# The attributes that an activation's parameters stand for, in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(node: Node, x: relax.Expr) -> Value:
    name = node.get("activation")
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise Error(f"its activation {name!r} is not supported")
    given = dict(zip(_ACTIVATIONS[name], node.get("activation_params", ()), strict=False))
    given |= {
        key: node.get(f"activation_{key}") for key in _ACTIVATIONS[name] if f"activation_{key}" in node.attributes
    }
    return node.apply(name, node.as_tensor(x), **given)


_WINDOW = "auto_pad dilations group kernel_shape pads strides"


@converter("FusedConv", domain=MICROSOFT, form=Form(4, f"{_WINDOW} activation activation_params"))
def _fused_conv(node: Node) -> Value:
    result = CONVERTERS["", "Conv"].convert(node)
    return _activated(node, op.add(result, node.tensor(3)) if node.has(3) else result)


_PARAMETERS = "activation activation_alpha activation_beta activation_gamma"


@converter("FusedGemm", domain=MICROSOFT, form=Form(3, f"alpha beta transA transB {_PARAMETERS}"))
def _fused_gemm(node: Node) -> Value:
    return _activated(node, CONVERTERS["", "Gemm"].convert(node))


@converter(
    "FusedMatMul", "TransposeMatMul", domain=MICROSOFT, form=Form(2, "alpha transA transB transBatchA transBatchB")
)
def _fused_matmul(node: Node) -> Value:
    def operand(index: int, letter: str) -> Value:
        order = list(range(len(node.shape(index))))
        if node.get(f"transBatch{letter}") and len(order) > 2:  # The rows come before the batch.
            order = [*order[1:-1], 0, order[-1]]
        if node.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return node.value(index) if order == sorted(order) else node.apply("Transpose", node.value(index), perm=order)

    result = node.apply("MatMul", operand(0, "A"), operand(1, "B"))
    return result if node.get("alpha", 1.0) == 1 else op.multiply(result, node.scalar(node.get("alpha")))


@converter("BiasGelu", "FastGelu", "Gelu", domain=MICROSOFT, form=Form(2))
def _gelu(node: Node) -> relax.Expr:
    x = op.add(node.tensor(0), node.tensor(1)) if node.has(1) else node.tensor(0)
    return op.nn.gelu_tanh(x) if node.proto.op_type == "FastGelu" else op.nn.gelu(x)


@converter("QuickGelu", domain=MICROSOFT, form=Form(1, "alpha"))
def _quick_gelu(node: Node) -> Value:
    return node.apply("Swish", node.value(0), alpha=node.get("alpha", 1.702))


def _skip_sum(node: Node, bias: int) -> relax.Expr:
    """The bias goes first, where it can join the product that made the input."""
    x = op.add(node.tensor(0), node.tensor(bias)) if node.has(bias) else node.tensor(0)
    return node.emit(op.add(x, node.tensor(1)))


@converter("SkipLayerNormalization", domain=MICROSOFT, form=Form(5, "epsilon"))
def _skip_layer_norm(node: Node) -> list[Any]:
    total = _skip_sum(node, 4)
    result = node.apply(
        "LayerNormalization", total, node.value(2), node.optional(3), epsilon=node.get("epsilon", 1e-12)
    )
    return [result, None, None, total]


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT, form=Form(4, "epsilon"))
def _skip_rms_norm(node: Node) -> list[Any]:
    total = _skip_sum(node, 3)
    return [node.apply("RMSNormalization", total, node.value(2), epsilon=node.get("epsilon", 1e-12)), None, None, total]


@converter("SimplifiedLayerNormalization", form=Form(2, "axis epsilon stash_type"))
def _rms_norm(node: Node) -> Value:
    return CONVERTERS["", "RMSNormalization"].convert(node)


def embedded(node: Node, real: Callable[[int, Value], Value], positions: int | None) -> list[Value]:
    """`real(index, values)` gives the floats for values from that input. `positions` is the input that has them."""
    batch, length = node.shape()
    if positions is None:
        node.at_least(node.shape(3)[0] - length, 0, f"has embeddings for only {node.shape(3)[0]} positions")

    def rows(table: int, indices: int | None) -> relax.Expr:
        if indices is None:
            found = node.compute((length, node.shape(table)[1]), lambda at, x: x(*at), node.tensor(table))
        else:
            found = indexer(node).take(node.tensor(table), node.tensor(indices), negative=False)
        return node.as_tensor(real(table, found))

    total = node.emit(op.add(rows(2, 0), rows(3, positions)))
    total = node.emit(op.add(total, rows(4, 1))) if node.has(1) and node.has(4) else total
    ends = op.zeros((batch,), "int32")
    if node.has(7):
        ends = op.sum(op.astype(op.equal(node.tensor(7), node.scalar(1, node.dtype(7))), "int32"), [1])
    vectors = (real(index, node.value(index)) for index in (5, 6))
    return [node.apply("LayerNormalization", total, *vectors, epsilon=node.get("epsilon", 1e-12)), ends, total]


@converter("EmbedLayerNormalization", domain=MICROSOFT, form=Form(9, "epsilon mask_index_type"))
def _embed_layer_norm(node: Node) -> list[Value]:
    return embedded(node, lambda _, values: values, 8 if node.has(8) else None)
