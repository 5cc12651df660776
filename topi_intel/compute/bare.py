"""The templates' definitions with no tile and no epilogue, on TE tensors, for schedules of your own."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import te

from ..errors import Error
from ..kernels.operand import Operand, packed_shape
from ..kernels.output import unchanged
from ..kernels.reduce import pool
from ..kernels.reduce.softmax import softmax as by_lanes
from ..workloads import BYTES, Dense, GlobalPool, Pool2d, Softmax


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
    return pool.pool2d(workload, 1, _operand(data, workload.data, packed=True), unchanged)


def global_pool(workload: GlobalPool, data: te.Tensor) -> te.Tensor:
    """Global pooling, from NCHW16c to NCHW16c."""
    return pool.global_pool(workload, 1, _operand(data, workload.data, packed=True), unchanged)


def softmax(workload: Softmax, data: te.Tensor) -> te.Tensor:
    """Softmax, on NCHW16c if the workload is `packed`, else on plain data."""
    return by_lanes(workload, _operand(data, workload.data, workload.packed), unchanged)
