"""ONNX Runtime's fused operators on quantised weights, taken apart again."""

import numpy as np
import onnx
from tvm import relax
from tvm.relax import op

from ....errors import Error
from ....ir import dtype_of
from ..structure import MICROSOFT, Form
from ..table import Node, Value, converter
from .fused import embedded


def scaled_product(node: Node, *inputs: Value | None) -> relax.Expr:
    """Of two operands, their two scales and their two zero points, as `quantize_dynamic` spells it out."""
    data, weight, data_scale, weight_scale, *zero_points = inputs
    if data_scale is None or weight_scale is None:
        raise Error("the scale of an operand is missing")
    scale = node.emit(op.multiply(node.as_tensor(data_scale), node.as_tensor(weight_scale)))
    sums = node.apply("MatMulInteger", data, weight, *zero_points)
    return node.emit(op.multiply(op.astype(sums, dtype_of(scale)), scale))


@converter("MatMulIntegerToFloat", domain=MICROSOFT, form=Form(7))
def _matmul_integer_to_float(node: Node) -> relax.Expr:
    result = scaled_product(node, *map(node.optional, range(6)))
    return op.add(result, node.tensor(6)) if node.has(6) else result


@converter("DynamicQuantizeMatMul", domain=MICROSOFT, form=Form(5))
def _dynamic_quantize_matmul(node: Node) -> relax.Expr:
    data, scale, zero_point = node.apply("DynamicQuantizeLinear", node.value(0), outputs=3)
    result = scaled_product(node, data, node.value(1), scale, node.value(2), zero_point, node.optional(3))
    return op.add(result, node.tensor(4)) if node.has(4) else result


@converter("QEmbedLayerNormalization", domain=MICROSOFT, form=Form(18, "epsilon mask_index_type"))
def _quantized_embed_layer_norm(node: Node) -> list[Value]:
    def real(index: int, values: Value) -> Value:
        return node.apply("DequantizeLinear", values, node.value(index + 6), node.optional(index + 11))

    return embedded(node, real, None)


_LSTM = "activation_alpha activation_beta activations clip direction hidden_size input_forget"


@converter("DynamicQuantizeLSTM", domain=MICROSOFT, form=Form(12, _LSTM))
def _dynamic_quantize_lstm(node: Node) -> list[Value]:
    """Only the weights are quantised here, where ONNX Runtime also rounds the input and the state."""

    def weights(index: int, parameters: int) -> np.ndarray:
        numbers = node.constant(index).transpose(0, 2, 1).astype(np.float32)
        scale, zero_point = (node.constant(parameters + i).reshape(len(numbers), -1, 1) for i in range(2))
        return (numbers - zero_point) * scale

    rest = map(node.optional, range(3, 8))
    return node.apply("LSTM", node.value(0), weights(1, 8), weights(2, 10), *rest, outputs=3, **node.attributes)


@converter("GatherBlockQuantized", domain=MICROSOFT, form=Form(4, "bits block_size gather_axis quantize_axis"))
def _gather_block_quantized(node: Node) -> Value:
    numbers, scales, zero_points = node.constant(0), node.constant(2), node.constant(3) if node.has(3) else None
    if numbers.dtype == np.uint8:  # Several to a byte along the last axis, and centred unless it says otherwise.
        if (bits := node.get("bits", 4)) not in (2, 4, 8):
            raise Error(f"it has {bits} bits; use 2, 4 or 8")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(f"UINT{bits}"))

        def unpacked(packed: np.ndarray) -> np.ndarray:
            parts = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
            return parts.reshape(*packed.shape[:-1], -1).astype(dtype)

        numbers, centre = unpacked(numbers), np.full(scales.shape, 2 ** (bits - 1)).astype(dtype)
        zero_points = centre if zero_points is None else unpacked(zero_points)[..., : scales.shape[-1]]
    blocks = {"axis": node.get("quantize_axis", 1), "block_size": node.get("block_size", 128)}
    table = node.apply("DequantizeLinear", numbers, scales, zero_points, **blocks)
    return node.apply("Gather", table, node.value(1), axis=node.get("gather_axis", 0))
