"""ONNX's Reduce operators."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import is_open
from ..folding import fold
from ..table import Node, converter


def _same(x: relax.Expr) -> relax.Expr:
    return x


# What is done to each element, the reduction, and what is done to its result.
_STEPS: dict[str, tuple[Callable[..., relax.Expr], ...]] = {
    "ReduceL1": (op.abs, op.sum, _same),
    "ReduceL2": (op.square, op.sum, op.sqrt),
    "ReduceLogSum": (_same, op.sum, op.log),
    "ReduceMax": (_same, op.max, _same),
    "ReduceMean": (_same, op.mean, _same),
    "ReduceMin": (_same, op.min, _same),
    "ReduceProd": (_same, op.prod, _same),
    "ReduceSum": (_same, op.sum, _same),
    "ReduceSumSquare": (op.square, op.sum, _same),
}


def _axes(node: Node) -> list[int]:
    axes = node.integers(1, "axes")
    if not axes:
        return [] if node.get("noop_with_empty_axes") else list(range(len(node.shape())))
    return sorted({node.axis(axis) for axis in axes})


def _of_nothing(node: Node) -> relax.Expr | None:
    """Over an axis of 0 beside open ones: the constant that one row gives, in every row."""
    axes, keeps = _axes(node), node.get("keepdims", 1)
    if not is_open(*node.shape()) or not any(node.shape()[axis] == 0 for axis in axes):
        return None
    row = np.empty([0 if axis in axes else 1 for axis in range(len(node.shape()))], node.dtype())
    results = fold(dataclasses.replace(node, inputs=[row, *node.inputs[1:]]))
    shape = [1 if axis in axes else size for axis, size in enumerate(node.shape()) if keeps or axis not in axes]
    return None if results is None else op.broadcast_to(node.as_tensor(results[0]), shape)


@converter(*_STEPS, fold=True)
def _reduce(node: Node) -> relax.Expr:
    if (constant := _of_nothing(node)) is not None:
        return constant
    first, reduce, last = _STEPS[node.proto.op_type]
    x, axes, dtype = node.tensor(0), _axes(node), node.dtype()
    if dtype == "bool":
        x, last = op.astype(x, "int32"), partial(op.astype, dtype=dtype)
    widened = (last in (op.sqrt, op.log) and dtype != "float32") or (reduce is op.sum and dtype == "float16")
    x = first(op.astype(x, "float32") if widened else x)
    x = last(reduce(x, axes, keepdims=bool(node.get("keepdims", 1))) if axes else x)
    return op.astype(x, dtype) if widened else x


@converter("ReduceLogSumExp", fold=True)
def _log_sum_exp(node: Node) -> relax.Expr:
    if (constant := _of_nothing(node)) is not None:
        return constant
    if not (axes := _axes(node)):
        return node.tensor(0)
    x = node.emit(op.astype(node.tensor(0), "float32"))
    # An infinite maximum would turn the differences into NaN.
    largest = node.emit(op.clip(op.max(x, axes, keepdims=True), -3e38, 3e38))
    result = op.add(op.log(op.sum(op.exp(op.subtract(x, largest)), axes, keepdims=True)), largest)
    return op.astype(result if node.get("keepdims", 1) else op.squeeze(result, axes), node.dtype())
