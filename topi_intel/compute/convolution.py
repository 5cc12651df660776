"""Convolution on packed data."""

from __future__ import annotations

from tvm import te

from ..errors import Error
from ..kernels.conv.direct import read_input
from ..kernels.gemm.tiling import block_depth
from ..kernels.gemm.weights import Dot, pack_weights
from ..kernels.operand import BLOCK, Expr, Operand, packed_shape
from ..workloads import Conv2d


def conv2d(conv: Conv2d, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """The bare formula, for schedules of your own: NCHW16c data, and weights from `pack_conv2d_weights`."""
    if conv.groups > 1:
        raise Error("compute.conv2d has no groups; topi_intel.schedule handles them")
    if Dot.of(conv):
        raise Error(f"compute.conv2d has no {conv.dtype}; topi_intel.schedule handles it")
    source = Operand.of(data, conv.data)
    steps, depth = block_depth(conv.group_inputs)

    def element(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        axes = dict(step=steps, kernel_row=conv.kernel[0], tap=conv.kernel[1], k=depth)
        step, kernel_row, tap, k = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
        y, x = row * conv.stride[0] + kernel_row * conv.dilation[0], column * conv.stride[1] + tap * conv.dilation[1]
        value = read_input(conv, source, image, 0, step * BLOCK + k, y, x)
        return te.sum(value * weight(block, step, kernel_row, tap, k, lane), axis=over)

    return te.compute(packed_shape(conv.output), element, name="conv2d")


def pack_conv2d_weights(weight: te.Tensor) -> te.Tensor:
    """OIHW as (output block, input block, row, column, input channel, output channel)."""
    packed = pack_weights(Operand.of(weight), 1)
    return te.compute((*packed.shape[:5], BLOCK), lambda *i: packed.read(*i[:5], 0, i[5]), name="packed_weight")
