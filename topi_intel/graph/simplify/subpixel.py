"""A transposed convolution with few outputs, as a plain one that has an output for each phase of the stride.

The phases then fill lanes that would be idle, and a shuffle puts each in its pixel.
"""

import numpy as np
from tvm import relax

from ...ir import array_of, constant, op_name, shape_of
from ...kernels.conv.phases import phase_kernels
from ...kernels.operand import BLOCK
from ..rewriter import Rewriter


def phases_as_channels(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    weight, attrs = array_of(call.args[1]) if op_name(call) == "nn.conv2d_transpose" else None, call.attrs
    if weight is None or weight.dtype.kind != "f" or (shape := shape_of(call)) is None:
        return None
    (inputs, outputs, height, width), (stride, across) = weight.shape, map(int, attrs.strides)
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    plain = layouts == ("NCHW", "IOHW", "NCHW") and {*map(int, attrs.dilation), int(attrs.groups)} == {1}
    # A tap of zero, to fill up a phase, would turn an infinite input into NaN.
    if not plain or not 1 < stride == across or height % stride or width % stride or not 0 < 2 * outputs <= BLOCK:
        return None
    top, left, *after = map(int, attrs.padding)
    if any(int(extra) > pad for extra, pad in zip(attrs.output_padding, after, strict=True)):
        return None
    sources = phase_kernels((height, width), (stride, stride), (1, 1))
    phases, (rows, columns) = weight.reshape(inputs, outputs, -1)[:, :, sources], sources.shape[1:]
    kernel = constant(np.moveaxis(phases, 0, 2).reshape(-1, inputs, rows, columns))
    emit, op = rewriter.emit, relax.op
    result = emit(op.nn.conv2d(call.args[0], kernel, padding=(rows - 1, columns - 1), out_dtype=str(call.ty.dtype)))
    result = emit(op.nn.pixel_shuffle(result, stride))
    if shape_of(result) == shape:
        return result
    return emit(op.strided_slice(result, [2, 3], [top, left], [top + shape[2], left + shape[3]], assume_inbound=True))
