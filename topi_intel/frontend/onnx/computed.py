"""Shapes and conditions that a run computes, as open sizes. As little as possible is read from the device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ...errors import Error
from ...ir import fixed_shape_of
from ...shapes.sizes import is_open, larger, smaller
from .folding import fold
from .shape_arithmetic import MOVES, data_inputs, follow
from .table import Node, OpenArray, Value, array_of_sizes, value_shape

_MOST_NUMBERS = 32


def _flag(size: int) -> int:
    """1 where the size is above zero, else 0."""
    return smaller(larger(size, 0), 1)


_LOGIC: dict[str, Callable[..., int]] = {
    "And": smaller,
    "Equal": lambda a, b: 1 - _flag(larger(a - b, b - a)),
    "Greater": lambda a, b: _flag(a - b),
    "GreaterOrEqual": lambda a, b: 1 - _flag(b - a),
    "Less": lambda a, b: _flag(b - a),
    "LessOrEqual": lambda a, b: 1 - _flag(a - b),
    "Not": lambda a: 1 - a,
    "Or": larger,
}


def is_few_numbers(value: Any) -> bool:
    """Whether a tensor that a run computes could be a shape or a condition."""
    shape = fixed_shape_of(value) if isinstance(value, relax.Expr) else None
    return shape is not None and math.prod(shape) <= _MOST_NUMBERS and "float" not in str(value.ty.dtype)


def _elements(value: np.ndarray | OpenArray) -> list[Any]:
    return list(value.elements) if isinstance(value, OpenArray) else value.ravel().tolist()


def _resolved(node: Node, value: Any, name: str) -> Any:
    """Exporters join a computed size to fixed ones. This goes back to it, so that the fixed ones stay so."""
    if not isinstance(value, relax.Expr):
        return value
    origin: Node | None = node.flow.origins.get(value)
    if origin is not None and (kind := origin.proto.op_type) in (*MOVES, "Cast", "Equal"):
        followed = data_inputs(origin) if kind in MOVES and kind != "Where" else range(len(origin.inputs))
        given = [(index, each) for index, each in enumerate(origin.inputs) if isinstance(each, relax.Expr)]
        if all(index in followed and is_few_numbers(each) for index, each in given):
            inputs = [_resolved(node, *each) for each in zip(origin.inputs, origin.proto.input, strict=True)]
            if kind == "Equal" and isinstance(inputs[1], np.ndarray) and (inputs[1] == -1).all():
                # PyTorch's `expand` looks for a -1 that was written among its sizes.
                parts = [extent(node, each) for each in _elements(inputs[0])]
                inputs[0] = array_of_sizes(parts, inputs[0].shape, origin.dtype())
            known = dataclasses.replace(origin, inputs=inputs)
            if results := follow(known) or fold(known):
                return results[0]
    return array_of_sizes(node.flow.read(value, name), value_shape(value), str(value.ty.dtype))


def numbers(node: Node, index: int, attribute: str = "") -> list[int]:
    """An input's whole numbers in a flat list, however late they are known. Older opsets have them as an attribute."""
    if not node.has(index):
        return list(node.get(attribute) or ())
    value = node.value(index)
    if isinstance(value, relax.Expr):
        if "float" in node.dtype(index):
            value = node.emit(relax.op.astype(value, "int64"))
        if fixed_shape_of(value) is None:
            raise Error(
                f"the length of its input {node.proto.input[index]!r} is open, and a rank or a count must be fixed"
            )
    return [x if is_open(x) else int(x) for x in _elements(_resolved(node, value, node.proto.input[index]))]


def extent(node: Node, size: int) -> int:
    """One of `numbers`, where a negative one is an error."""
    if size not in node.openness.signed:
        return size
    node.at_least(size, 0, "is given a negative size")
    return node.openness.signed[size][0]


def extents(node: Node, index: int, attribute: str = "") -> list[int]:
    """As `numbers`, with none negative."""
    return [extent(node, size) for size in numbers(node, index, attribute)]


def _on_host(node: Node, value: Any) -> int | None:
    """One whole number or flag that follows from shapes, if it does."""
    if not isinstance(value, relax.Expr):
        (only, *others) = _elements(value) or [0.5]
        return (
            None if others or not (is_open(only) or float(only).is_integer()) else only if is_open(only) else int(only)
        )
    origin: Node | None = node.flow.origins.get(value)
    if origin is None or math.prod(value_shape(value)) != 1:
        return None
    kind = origin.proto.op_type
    if kind in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return _on_host(node, origin.value(0))
    operands: list[Any] = [_on_host(node, each) for each in origin.inputs] if kind in (*_LOGIC, "Cast") else [None]
    if None in operands:
        return None
    if kind == "Cast":
        return _flag(larger(operands[0], -operands[0])) if str(value.ty.dtype) == "bool" else None
    return _LOGIC[kind](*operands)


def condition(node: Node, value: Value, name: str) -> int:
    """A flag as a size that is 0 or 1. One that compares shapes needs no wait for the device."""
    if math.prod(value_shape(value)) != 1:
        raise Error(f"its condition {name!r} has the shape {value_shape(value)}, and must be one flag")
    known = _on_host(node, value)
    if known is not None:
        return known
    origin: Node | None = node.flow.origins.get(value)
    if origin is not None and origin.proto.op_type == "Cast" and origin.dtype() == "bool":
        return condition(node, origin.value(0), origin.proto.input[0])
    return node.flow.count(node.as_tensor(value), name)
