"""The table of ONNX operators, and the view of a node that a converter gets.

A further operator is one function under `@converter(...)`, in a module that `operators/__init__.py` imports.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
import onnx
from tvm import ir, relax, te, tirx

from ... import registry
from ...errors import Error
from ...ir import BOUNDS, Bounds, Shape, bounds_attr, call_te, check_size, static_shape
from ...kernels.operand import choose, ravel
from ...shapes.sizes import OpenSizeError, is_open
from ...shapes.symbolic import expression, extents_of
from ..network import device_constant, device_dtype
from .flow import Flow
from .openness import Openness
from .state import Cache
from .structure import KNOWN_OPSET, Form, describe, name_of


@dataclass(frozen=True)
class OpenArray:
    """A small tensor of whole numbers that follow from the inputs' shapes, some of them open."""

    elements: tuple[int, ...]
    shape: Shape
    dtype: str

    def as_tensor(self, builder: relax.BlockBuilder) -> relax.Expr:
        def element(*at: tirx.Var) -> tirx.Expr:
            dtype = device_dtype(self.dtype, "a shape")
            options = [expression(x).astype(dtype) if is_open(x) else tirx.const(x, dtype) for x in self.elements]
            return choose(ravel(at, self.shape), options)

        return builder.emit(call_te(builder, lambda: te.compute(self.shape, element, "sizes"), [], "sizes"))


def array_of_sizes(elements: Sequence[int], shape: Shape, dtype: str) -> np.ndarray | OpenArray:
    return OpenArray(tuple(elements), shape, dtype) if is_open(*elements) else np.array(elements, dtype).reshape(shape)


# An array is known at compile time. An expression is computed at run time.
Value: TypeAlias = np.ndarray | OpenArray | relax.Expr


class NotConstantError(Error):
    """A value that an operator needs at compile time, such as an axis, is known only at run time."""

    def __init__(self, message: str, value: str = "", inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.value = value
        self.inputs = inputs  # The model's inputs that it is computed from.


@dataclass(frozen=True)
class Node:
    """One ONNX node, with its inputs resolved. Inputs are numbered as in ONNX; an absent one is None."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]  # Strings are `str`, and tensors are arrays.
    wanted: Sequence[bool]  # For each output, whether anything reads it.
    flow: Flow
    expression: Callable[[str], relax.Expr]  # A named value as Relax. A weight becomes one constant, however shared.
    subgraph: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]  # The results of a graph among its attributes.

    @property
    def builder(self) -> relax.BlockBuilder:
        return self.flow.builder

    @property
    def openness(self) -> Openness:
        return self.flow.openness

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def value(self, index: int) -> Value:
        if not self.has(index):
            raise Error(f"its input {index} is missing")
        return self.inputs[index]

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if self.has(index) else None

    def tensor(self, index: int) -> relax.Expr:
        self.value(index)
        return self.expression(self.proto.input[index])

    def tensors(self) -> list[relax.Expr]:
        return [self.tensor(index) for index in range(len(self.inputs))]

    def known(self, index: int) -> np.ndarray | None:
        """An input's elements, if it is there and is a constant."""
        value = self.optional(index)
        return value if isinstance(value, np.ndarray) else None

    def constant(self, index: int) -> np.ndarray:
        """The elements of an input that must be a constant."""
        value = self.value(index)
        if isinstance(value, OpenArray):
            raise OpenSizeError(f"it needs fixed sizes in the place of {list(value.elements)}")
        if not isinstance(value, np.ndarray):
            name = self.proto.input[index]
            raise NotConstantError(f"its input {name!r} must be known at compile time", name)
        return value

    def integers(self, index: int, attribute: str) -> list[int] | None:
        """A list that is an input in newer opsets, and an attribute in older ones."""
        return [x if is_open(x) else int(x) for x in self.sizes(index)] if self.has(index) else self.get(attribute)

    def sizes(self, index: int) -> list[Any]:
        """As `constant`, in a flat list that may hold open sizes."""
        value = self.value(index)
        return list(value.elements) if isinstance(value, OpenArray) else self.constant(index).ravel().tolist()

    def at_least(self, size: int, low: int, fault: str) -> None:
        """Require something of an open size. `fault` says what the node does otherwise."""
        self.openness.at_least(size, low, f"{describe(self.proto)} {fault}")

    def equal(self, sizes: Sequence[int], fault: str) -> int:
        """Likewise, that sizes are equal. Returns the one to go on with."""
        return self.openness.equal(sizes, f"{describe(self.proto)} {fault}")

    def cache(self, past: Any) -> Cache | None:
        """The state that a value is, if this node's output replaces it and so may be written in place."""
        cache = self.flow.caches.get(past) if isinstance(past, relax.Expr) else None
        own = cache is not None and cache.present is None and cache.writer.output == self.proto.output
        return cache if own else None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def shape(self, index: int = 0) -> Shape:
        return value_shape(self.value(index))

    def dtype(self, index: int = 0) -> str:
        value = self.value(index)
        return device_dtype(value.ty.dtype if isinstance(value, relax.Expr) else value.dtype, f"its input {index}")

    def axis(self, axis: int, rank: int | None = None) -> int:
        """An axis of the first input, or of a tensor of `rank` axes, counted from the front."""
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise Error(f"the axis {axis} is out of range for a tensor of rank {rank}")
        return axis % rank

    def scalar(self, number: float, dtype: str | None = None) -> relax.Expr:
        """A number or an open size in `dtype`, by default that of the first input."""
        if is_open(number):
            return OpenArray((cast(int, number),), (), dtype or self.dtype()).as_tensor(self.builder)
        with np.errstate(over="ignore"):
            return device_constant(np.array(number).astype(dtype or self.dtype()))

    def emit(self, expression: relax.Expr) -> relax.Expr:
        return self.builder.emit(expression)

    def apply(self, op_type: str, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> Any:
        """What a standard operator makes of some values, as a part of this node. Several outputs come as a list."""
        names = ["" if value is None else str(index) for index, value in enumerate(inputs)]
        proto = onnx.NodeProto(op_type=op_type, input=names, output=[*"0123"[:outputs]], name=name_of(self.proto))

        def expression(name: str) -> relax.Expr:
            return self.as_tensor(inputs[int(name)])

        given = proto, KNOWN_OPSET, inputs, attributes, [True] * outputs
        part = Node(*given, self.flow, expression, self.subgraph)
        results = CONVERTERS["", op_type].convert(part)
        settled = [
            x if isinstance(x, np.ndarray) else self.as_tensor(x)
            for x in (results if isinstance(results, list) else [results])
        ]
        return settled[0] if outputs == 1 else settled[:outputs]

    def as_tensor(self, value: Value) -> relax.Expr:
        """A value as a constant or a variable."""
        if isinstance(value, OpenArray):
            return value.as_tensor(self.builder)
        if isinstance(value, np.ndarray):
            own = [index for index, each in enumerate(self.inputs) if each is value]
            return self.tensor(own[0]) if own else device_constant(value)
        return value if isinstance(value, relax.Var | ir.GenericConst) else self.emit(value)

    def bounds(self, position: int, low: int, high: int) -> Bounds:
        """What the indices at `position` among a kernel's operands may hold. A run that gives another raises."""
        message = f"an index of {describe(self.proto)} is out of range: it takes {low} to {high - 1}"
        return Bounds(position, low, high, message)

    def compute(
        self, shape: Sequence[int], element: Callable[..., Any], *operands: relax.Expr, bounds: Sequence[Bounds] = ()
    ) -> relax.Expr:
        """A tensor given by a formula, `element(index, *operands as TE tensors)`."""
        check_size(shape, "its result")
        name = self.proto.op_type.lower()

        def define(*tensors: te.Tensor) -> te.Tensor:
            return te.compute(tuple(shape), lambda *at: element(at, *tensors), name=name)

        attrs = {BOUNDS: bounds_attr(bounds)} if bounds else None
        return self.emit(call_te(self.builder, define, [*map(self.as_tensor, operands)], name, attrs))


def value_shape(value: Value) -> Shape:
    return static_shape(value) if isinstance(value, relax.Expr) else value.shape


def broadcast_element(tensor: te.Tensor, at: Sequence[Any]) -> Any:
    """The element that numpy's broadcasting puts at the index `at`."""
    trailing = at[len(at) - len(tensor.shape) :]
    return tensor(*(0 if size == 1 else i for i, size in zip(trailing, extents_of(tensor), strict=True)))


# Gives the node's output, or a list of them. Outputs that nothing wants may be None, or left off the end.
Convert = Callable[[Node], Any]


@dataclass(frozen=True)
class Converter:
    convert: Convert
    fold: bool  # Whether a node whose inputs are all constants is worked out by `onnx.reference` instead.
    form: Form | None = None


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(
    *op_types: str, domain: str = "", fold: bool = False, form: Form | None = None
) -> Callable[[Convert], Convert]:
    """Register a converter, in place of any earlier one. Without `fold`, it sees every node, constant or not."""
    caller = sys._getframe(1).f_globals.get("__name__", "__main__")

    def register(convert: Convert) -> Convert:
        # The cache of whole models must know whose code a model depends on. A partial has no module of its own.
        registry.note_converter(caller, getattr(getattr(convert, "func", convert), "__module__", caller))
        CONVERTERS.update({(domain, op_type): Converter(convert, fold, form) for op_type in op_types})
        return convert

    return register
