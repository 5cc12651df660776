"""ONNX Runtime's operators for ragged batches."""

import numpy as np
from tvm import relax

from ....compute import flatten_and_unpad, pad_and_unflatten
from ....errors import Error
from ....ir import check_size
from ..table import Node, Value, converter

_DOMAIN = "com.microsoft"


def _check(node: Node, inputs: int) -> None:
    """onnx has no schema for this domain, so nothing else checks the node."""
    if len(node.inputs) != inputs or node.attributes:
        raise Error(f"it takes {inputs} inputs and no attribute")


def _check_indices(node: Node, rows: int) -> None:
    """Indices that are computed at run time are tested then, by a kernel."""
    known = node.known(1)
    if known is not None and np.any(wrong := (known < 0) | (known >= rows)):
        raise Error(f"its index {known[wrong][0]} is out of range for {rows} padded rows")


@converter("FlattenAndUnpad", domain=_DOMAIN)
def _flatten_and_unpad(node: Node) -> list[Value]:
    _check(node, 2)
    rows = node.builder.call_te(flatten_and_unpad, node.tensor(0), node.tensor(1))
    dims = np.array(node.shape()[:2], np.int64)
    _check_indices(node, int(dims.prod()))
    return [rows, dims]


@converter("PadAndUnflatten", domain=_DOMAIN)
def _pad_and_unflatten(node: Node) -> relax.Expr:
    _check(node, 3)
    dims = node.constant(2)
    if dims.shape != (2,) or dims.dtype.kind != "i" or dims.min() < 0:
        raise Error(f"its unflatten_dims must be two sizes, not {dims.tolist()}")
    check_size((*dims.tolist(), *node.shape()[1:]), "its result")
    padded = node.builder.call_te(pad_and_unflatten, node.tensor(0), node.tensor(1), dims.tolist())
    _check_indices(node, int(dims.prod()))
    return padded
