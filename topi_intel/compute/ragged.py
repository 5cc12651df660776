"""Between a padded batch of sequences and its rows in use: FlattenAndUnpad and PadAndUnflatten.

Each is the other's gradient, so rows with the same index add up. An index out of range reads zeros and writes nothing.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ..errors import Error
from ..kernels.operand import Expr, Operand, ravel
from ..kernels.ragged import WORKLOAD, picked_row
from ..workloads import FlattenAndUnpad, PadAndUnflatten, Ragged


def _sizes(data: te.Tensor, indices: te.Tensor) -> tuple[tuple[int, ...], int]:
    if not all(isinstance(size, tirx.IntImm) for size in (*data.shape, *indices.shape)):
        raise Error("the data and the indices need static shapes")
    if len(indices.shape) != 1:
        raise Error(f"the indices must have one axis, not the shape {tuple(map(int, indices.shape))}")
    return tuple(map(int, data.shape)), int(indices.shape[0])


def _marked(workload: Ragged, element: Callable[..., Expr]) -> te.Tensor:
    if workload.empty:
        return te.compute(workload.output, lambda *_: tirx.const(0, workload.dtype), name=workload.operator)
    return te.compute(workload.output, element, workload.operator, attrs={WORKLOAD: json.dumps(workload.to_json())})


def flatten_and_unpad(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
    """From data (M1, M2, ...) and indices (K,) to (K, ...): those rows of the first two axes taken as one."""
    unpad = FlattenAndUnpad(*_sizes(data, indices), str(data.dtype), str(indices.dtype))
    return _marked(unpad, lambda k, *rest: picked_row(unpad, Operand.of(data), indices(k), rest))


def pad_and_unflatten(data: te.Tensor, indices: te.Tensor, dims: Sequence[int]) -> te.Tensor:
    """From data (K, ...) and indices (K,) to (M1, M2, ...), for `dims` (M1, M2): zero but for those rows."""
    shape, count = _sizes(data, indices)
    pad = PadAndUnflatten(shape, dims, str(data.dtype), str(indices.dtype))
    if count != pad.count:
        raise Error(f"there are {count} indices for {pad.count} rows of data; give one for each row")

    def element(*index: Expr) -> Expr:
        k = te.reduce_axis((0, count), "k")
        aimed = indices(k) == ravel(index[:2], pad.dims).astype(pad.index_dtype)
        return te.sum(tirx.if_then_else(aimed, data(k, *index[2:]), tirx.const(0, pad.dtype)), axis=k)

    return _marked(pad, element)
