"""Dense layers, pools and softmax, for schedules of your own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import te, tirx, topi

from ..errors import Error
from ..kernels.arithmetic import reduce_max
from ..kernels.operand import BLOCK, Expr, Operand, packed_shape
from ..kernels.output import packed_output, unchanged
from ..kernels.reduce.pool import counted_taps
from ..workloads import BYTES, Dense, GlobalPool, Pool2d, Softmax
from .layout import pack


def _operand(tensor: te.Tensor, shape: Sequence[int], packed: bool = False) -> Operand:
    stored, wanted = tuple(map(int, tensor.shape)), packed_shape(shape) if packed else tuple(shape)
    if stored != wanted:
        hint = "; compute.pack makes that of NCHW data" if packed else ""
        raise Error(f"{tensor.name} has shape {stored}, and the workload needs {wanted}{hint}")
    return Operand.of(tensor, shape)


def dense(workload: Dense, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """`data @ weight.T`, all plain."""
    if workload.dtype in BYTES:
        raise Error(f"compute.dense has no {workload.dtype}; topi_intel.schedule handles it")
    rows, columns = _operand(data, workload.data), _operand(weight, workload.weight)
    k = te.reduce_axis((0, workload.data[1]), "k")
    return te.compute(workload.output, lambda i, j: te.sum(rows.read(i, k) * columns.read(j, k), axis=k), name="dense")


def pool2d(workload: Pool2d, data: te.Tensor) -> te.Tensor:
    """Max or average pooling, from NCHW16c to NCHW16c."""
    source, averages = _operand(data, workload.data, packed=True), workload.kind == "avg"

    def window(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        taps = [te.reduce_axis((0, extent), "tap") for extent in workload.kernel]
        axes = zip((row, column), workload.stride, taps, workload.dilation, workload.padding[:2], strict=True)
        y, x = (at * stride + tap * dilation - before for at, stride, tap, dilation, before in axes)
        value = source.guarded(image, block * BLOCK + lane, y, x, fill=0 if averages else -math.inf).astype("float32")
        return te.sum(value, taps) if averages else reduce_max(value, taps)

    def value(*index: Expr) -> Expr:
        count = tirx.max(counted_taps(workload, 0, index[2]) * counted_taps(workload, 1, index[3]), 1)
        return (sums(*index) / count if averages else sums(*index)).astype(workload.dtype)

    sums = te.compute(packed_shape(workload.output), window, "sums")
    return packed_output(workload.output, value, unchanged)


def global_pool(workload: GlobalPool, data: te.Tensor) -> te.Tensor:
    """Global pooling, from NCHW16c to NCHW16c."""
    source, (_, _, height, width) = _operand(data, workload.data, packed=True), workload.data

    def image(n: Expr, block: Expr, _row: Expr, _column: Expr, lane: Expr) -> Expr:
        pixel = [te.reduce_axis((0, extent), "pixel") for extent in (height, width)]
        value = source.read(n, block * BLOCK + lane, *pixel).astype("float32")
        return reduce_max(value, pixel) if workload.kind == "max" else te.sum(value, pixel)

    sums, count = (
        te.compute(packed_shape(workload.output), image, "sums"),
        height * width if workload.kind == "avg" else 1,
    )
    return packed_output(workload.output, lambda *index: (sums(*index) / count).astype(workload.dtype), unchanged)


def softmax(workload: Softmax, data: te.Tensor) -> te.Tensor:
    """Softmax, on NCHW16c if the workload is `packed`, else on plain data."""
    source = _operand(data, workload.data, workload.packed)
    plain = te.compute(workload.data, lambda *index: source.read(*index).astype("float32"), "plain")
    result = topi.cast(topi.nn.softmax(plain, workload.axis), workload.dtype)
    return pack(result) if workload.packed else result
