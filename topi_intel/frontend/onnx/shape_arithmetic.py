"""Nodes on shapes that hold open sizes, worked out at import as far as they are whole numbers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ...shapes import sizes
from .folding import fold
from .table import Node, OpenArray, array_of_sizes

MOVES = "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where".split()


def _equal(a: int, b: int) -> bool:
    return a == b or not (a < b or a > b)


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "Abs": lambda x: sizes.larger(x, -x),
    "Add": operator.add,
    "Ceil": lambda x: x,
    "Floor": lambda x: x,
    "Max": lambda *xs: functools.reduce(sizes.larger, xs),
    "Min": lambda *xs: functools.reduce(sizes.smaller, xs),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_DIVISIONS = {"Div": operator.floordiv, "Mod": operator.mod}
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "Equal": _equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def follow(node: Node) -> list[Any] | None:
    """The node's outputs; None if it is left to its converter, which sees its inputs as tensors."""
    given = [value for value in node.inputs if value is not None]
    kinds = [isinstance(value, OpenArray) for value in given if isinstance(value, OpenArray | np.ndarray)]
    if len(kinds) < len(given) or not any(kinds):
        return None
    try:
        return _moved(node) if node.proto.op_type in MOVES else _computed(node, given)
    except sizes.OpenSizeError:
        return None


def data_inputs(node: Node) -> range:
    """The inputs whose elements one of `MOVES` moves."""
    return {"Concat": range(len(node.inputs)), "Where": range(1, 3)}.get(node.proto.op_type, range(1))


def _moved(node: Node) -> list[Any] | None:
    """The operator moves the elements' numbers, which are then looked up."""
    data = data_inputs(node)
    elements: list[Any] = []
    inputs, proto = list(node.inputs), onnx.NodeProto()
    proto.CopyFrom(node.proto)
    for index in data:
        start = len(elements)
        elements += node.sizes(index)
        inputs[index], proto.input[index] = np.arange(start, len(elements)).reshape(node.shape(index)), f"\0{index}"
    results = fold(dataclasses.replace(node, proto=proto, inputs=inputs))
    if results is None:
        return None
    return [array_of_sizes([elements[n] for n in x.flat], x.shape, node.dtype(data[0])) for x in results]


def _computed(node: Node, given: Sequence[Any]) -> list[Any] | None:
    kind, dtype, lists = node.proto.op_type, node.dtype(), [node.sizes(index) for index in range(len(given))]
    if any(not sizes.is_open(x) and not float(x).is_integer() for own in lists for x in own):
        return None
    lists = [[x if sizes.is_open(x) else int(x) for x in own] for own in lists]
    if kind == "Cast":
        dtype = str(onnx.helper.tensor_dtype_to_np_dtype(node.get("to")))
        exact = dtype in ("int32", "int64", "float32", "float64")
        return [array_of_sizes(lists[0], node.shape(), dtype)] if exact else None
    if kind in ("ReduceProd", "ReduceSum") and len(node.shape()) == 1 and not node.get("noop_with_empty_axes"):
        total = math.prod(lists[0]) if kind == "ReduceProd" else sum(lists[0])
        return [array_of_sizes([total], (1,) * node.get("keepdims", 1), dtype)]
    function = _ARITHMETIC.get(kind) or _COMPARISONS.get(kind) or ("int" in dtype and _DIVISIONS.get(kind))
    if not function:
        return None
    arrays = np.broadcast_arrays(*(np.array(own, object).reshape(node.shape(n)) for n, own in enumerate(lists)))
    operands = list(zip(*(array.flat for array in arrays), strict=True))
    for dividend, divisor in operands if kind in _DIVISIONS else ():  # ONNX rounds towards zero, and a size down.
        if sizes.below(dividend, 0) or sizes.below(divisor, 1):
            return None
        node.at_least(dividend, 0, "divides a negative size")
        node.at_least(divisor, 1, "divides by an empty size")
    results = [function(*each) for each in operands]
    return [array_of_sizes(results, arrays[0].shape, "bool" if kind in _COMPARISONS else dtype)]
