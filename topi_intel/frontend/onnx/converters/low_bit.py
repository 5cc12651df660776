"""Weights of few bits with a scale for each block, which keep that width in the model."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from ....errors import Error
from ....kernels.gemm.weights import to_words
from ....kernels.matmul.low_bit import LowBitWeights
from ....kernels.operand import BLOCK, ceil_div
from ....workloads import FLOATS
from ..structure import MICROSOFT, Form
from ..table import Node, converter

_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}


def dequantized_blocks(node: Node, axis: int, dtype: str) -> relax.Expr | None:
    """A DequantizeLinear, if it is of a constant matrix in blocks that the template takes."""
    numbers, scales, block = node.known(0), node.known(1), node.get("block_size", 0)
    zero_points = node.known(2) if node.has(2) or scales is None else np.zeros(scales.shape, np.int8)
    if numbers is None or scales is None or zero_points is None or numbers.ndim != 2 or not numbers.size:
        return None
    bits, axis = _BITS.get(str(numbers.dtype)), node.axis(axis)
    if not bits or block < 1 or block % BLOCK or not {dtype, str(scales.dtype)} <= set(FLOATS):
        return None
    numbers, scales, zero_points = (each if axis else each.T for each in (numbers, scales, zero_points))
    if not scales.shape == zero_points.shape == (len(numbers), ceil_div(numbers.shape[1], block)):
        return None
    shift = 0 if str(numbers.dtype).startswith("u") else 2 ** (bits - 1)
    numbers, zero_points = (each.astype(np.int16) + shift for each in (numbers, zero_points))
    result = LowBitWeights.of(numbers, bits, block, scales, zero_points, dtype).dequantized(node.builder)
    return result if axis else node.emit(relax.op.permute_dims(result))


def _rows(node: Node, index: int, rows: int, count: int) -> np.ndarray:
    """An input's bytes, in rows that each hold at least `count` numbers."""
    packed, bits = node.constant(index), node.get("bits", 4)
    if packed.dtype != np.uint8 or packed.size % rows or packed.size // rows * 8 < count * bits:
        raise Error(
            f"its input {index}, {packed.dtype} {packed.shape}, does not hold {rows} x {count} {bits}-bit numbers"
        )
    return packed.reshape(rows, -1)


def _unpacked(node: Node, index: int, rows: int, count: int) -> np.ndarray:
    """The first `count` numbers of each row of an input's bytes."""
    packed, bits = _rows(node, index, rows, count), node.get("bits", 4)
    parts = [packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(rows, -1)[:, :count]


def _in_group_order(node: Node, inputs: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """For g_idx: the inputs sorted by their group, with -1 to fill each group's last block; and each block's group."""
    groups, count = node.constant(4).ravel()[:inputs], ceil_div(inputs, block)
    if groups.size < inputs or groups.dtype.kind not in "iu" or not 0 <= groups.min() <= groups.max() < count:
        raise Error(f"its g_idx must give each of its {inputs} inputs a block from 0 to {count - 1}")
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups, minlength=count))[:-1])
    order = np.concatenate([np.pad(each, (0, -len(each) % block), constant_values=-1) for each in members])
    return order.astype(np.int32), groups[order[::block]]


def _gathered(at: Sequence[tirx.Var], data: te.Tensor, order: te.Tensor) -> tirx.Expr:
    """The data with its last axis in `order`, and zeros for -1."""
    return tirx.Select(order(at[-1]) < 0, tirx.const(0, str(data.dtype)), data(*at[:-1], tirx.max(order(at[-1]), 0)))


# accuracy_level allows a lower precision, and requires none.
@converter("MatMulNBits", domain=MICROSOFT, form=Form(6, "K N accuracy_level bits block_size"))
def _matmul_n_bits(node: Node) -> relax.Expr:
    inputs, outputs, block, bits = node.get("K", 0), node.get("N", 0), node.get("block_size", 0), node.get("bits", 4)
    if bits not in (2, 4, 8) or block < 1 or block % BLOCK:
        raise Error(f"it has {bits} bits in blocks of {block}; use 2, 4 or 8 bits, and blocks that are multiples of 16")
    if min(inputs, outputs) < 1 or node.shape()[-1:] != (inputs,):
        raise Error(f"its K and N, {inputs} and {outputs}, do not fit data of shape {node.shape()}")
    blocks = ceil_div(inputs, block)
    if 0 in node.shape(1):  # The schema's way to omit a projection.
        zeros = relax.op.zeros((*node.shape()[:-1], outputs), node.dtype())
        return relax.op.add(zeros, node.tensor(5)) if node.has(5) else zeros

    def by_block(index: int) -> np.ndarray:
        if node.constant(index).size != outputs * blocks or node.dtype(index) not in FLOATS:
            raise Error(f"its input {index} needs a float for each of {outputs} x {blocks} blocks")
        return node.constant(index).reshape(outputs, blocks)

    zero_points = np.array(2 ** (bits - 1))
    if node.has(3):
        zero_points = _unpacked(node, 3, outputs, blocks) if node.dtype(3) == "uint8" else by_block(3)
    data, rows, scales = node.tensor(0), _rows(node, 1, outputs, inputs), by_block(2)
    if node.has(4) and not np.array_equal(node.constant(4).ravel()[:inputs], np.arange(inputs) // block):
        order, groups = _in_group_order(node, inputs, block)
        data = node.compute((*node.shape()[:-1], len(order)), _gathered, data, order)
        words, inputs = to_words(_unpacked(node, 1, outputs, inputs)[:, order], bits), len(order)
        scales, zero_points = scales[:, groups], zero_points[:, groups] if zero_points.ndim else zero_points
    elif inputs % BLOCK:
        words = to_words(_unpacked(node, 1, outputs, inputs), bits)
    else:  # The bytes are the words already.
        words = np.require(np.ascontiguousarray(rows[:, : inputs * bits // 8]).view("<i4"), requirements="A")
    weights = LowBitWeights.of_words(words, inputs, bits, block, scales, zero_points, node.dtype())
    if (result := weights.product(data)) is None:  # The data is empty.
        result = relax.op.matmul(data, relax.op.permute_dims(weights.dequantized(node.builder)))
    return relax.op.add(result, node.tensor(5)) if node.has(5) else result
