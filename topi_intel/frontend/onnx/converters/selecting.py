"""NonZero and NonMaxSuppression. Each fills a tensor of the largest size that it can give, and counts."""

import numpy as np
import onnx

from ....errors import Error
from ....ir import array_of
from ....kernels.detection import suppressed
from ....kernels.selection import non_zero
from ..table import Counted, Node, Value, converter


@converter("NonZero")
def _non_zero(node: Node) -> Value | Counted:
    shape = node.shape() or (1,)
    if (known := node.known(0)) is not None:
        return np.array(np.nonzero(known.reshape(shape)), np.int64)

    places, count = non_zero(node.builder, node.apply("Cast", node.value(0), to=onnx.TensorProto.BOOL))
    return Counted(places, 1, count)


@converter("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Value | Counted:
    if len(node.shape(1)) != 3 or node.shape() != (node.shape(1)[0], node.shape(1)[2], 4):
        raise Error(f"its boxes of shape {node.shape()} do not fit its scores of shape {node.shape(1)}")
    (batch, classes, size), centred = node.shape(1), bool(node.get("center_point_box"))
    given = [node.has(index) and 0 not in node.shape(index) for index in range(5)]
    limit, overlap, least = (
        node.tensor(index) if given[index] else node.scalar(0, dtype)
        for index, dtype in enumerate(("int64", "float32", "float32"), 2)
    )
    known = array_of(limit)
    rows, most = batch * classes, size if known is None else min(max(known.item(), 0), size)
    if not rows * most:
        return np.empty((0, 3), np.int64)

    # Where the boxes were themselves selected, `counting` adds how many there are.
    present = node.as_tensor(node.value(5)) if node.has(5) else node.scalar(size, "int32")
    settings = [limit, overlap, least, present]
    kept, count = suppressed(node.builder, node.tensor(0), node.tensor(1), settings, most, centred, given[4])
    return Counted(kept, 0, count)
