"""Frozen descriptions of operators: shapes, attributes and type. Importing this loads no TVM.

Shapes are the plain ones (NCHW data, OIHW weights), whatever layout a schedule keeps them in. A stride, dilation or
kernel is one number or (height, width). Padding is one number, (height, width) or (top, left, bottom, right).
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from .errors import Error

__all__ = ["Conv2d", "Conv2dTranspose", "Dense", "Elementwise", "FlattenAndUnpad", "GlobalPool", "Matmul", "PadAndUnflatten", "Pool2d", "Softmax", "Workload"]

Shape = tuple[int, ...]
if TYPE_CHECKING:
    Sizes = Any  # Given as a number or a sequence; a tuple from then on.
else:
    Sizes = int | Sequence[int]

FLOATS = ("float32", "float16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
BYTES = ("int8", "uint8")
"""Types of the data of a quantised `Conv2d` or `Dense`. Its weights are int8 and its result is int32."""
_QUANTIZED_FIELDS = ("pad_value", "asymmetric")


@dataclass(frozen=True)
class Workload:
    """Base of the operators that have a schedule template."""

    operator: ClassVar[str]
    if TYPE_CHECKING:
        data: Shape = dataclasses.field(init=False)

        @property
        def dtype(self) -> str: ...

    @property
    def inputs(self) -> dict[str, Shape]:
        """The operator's inputs by name, in order."""
        return {"data": self.data}

    def input_dtype(self, name: str) -> str:
        """The type of one of `inputs`."""
        return "int8" if name != "data" and self.dtype in BYTES else self.dtype

    @property
    def output_dtype(self) -> str:
        """The result's type, before any epilogue."""
        return "int32" if "weight" in self.inputs and self.dtype in BYTES else self.dtype

    @property
    def output(self) -> Shape:
        """The result's shape."""
        return self.data

    @property
    def flops(self) -> int:
        """Operations of the direct algorithm, a multiply-add counting as two."""
        raise NotImplementedError

    def at_precision(self, precision: str) -> Workload:
        """The workload that runs in this one's place. Only float32 gives way to float16."""
        return dataclasses.replace(self, dtype=precision) if self.dtype == "float32" else self  # type: ignore[call-arg]

    def to_json(self) -> dict[str, Any]:
        """The form that tuning logs and saved models hold."""
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        fields = {name: value for name, value in fields.items() if value or name not in _QUANTIZED_FIELDS}
        return {"operator": self.operator, **fields}

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> Workload:
        """The inverse of `to_json`."""
        fields = dict(record)
        name = fields.pop("operator", None)
        if not isinstance(name, str) or name not in _OPERATORS:
            raise Error(f"unknown operator {name!r}")
        try:
            return _OPERATORS[name](**fields)
        except TypeError as error:
            raise Error(f"bad fields for {name}: {error}") from None

    def __init_subclass__(cls) -> None:
        if "operator" in vars(cls):
            _OPERATORS[cls.operator] = cls

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise Error(f"{type(self).__name__}: {problem}")

    def _numbers(self, field: str, count: int | None, *, least: int = 1, spread: bool = False) -> None:
        """Store a field as a tuple of `count` integers. With `spread`, a shorter one is repeated."""
        given = getattr(self, field)
        try:
            values = tuple(map(operator.index, [given] if spread and np.ndim(given) == 0 else given))
        except (TypeError, ValueError):
            raise Error(f"{type(self).__name__}: {field} must hold whole numbers, not {given!r}") from None
        if spread and count and len(values) in (1, 2):
            values *= count // len(values)
        self._require(count in (None, len(values)), f"{field} needs {count} numbers, not {given!r}")
        self._require(all(value >= least for value in values), f"{field} must be at least {least}, not {given!r}")
        object.__setattr__(self, field, values)

    def _one_of(self, field: str, allowed: Sequence[object]) -> None:
        given = getattr(self, field)
        self._require(given in allowed, f"{field} must be one of {', '.join(map(str, allowed))}, not {given!r}")
        object.__setattr__(self, field, allowed[allowed.index(given)])

    def _check_asymmetric(self, asymmetric: bool) -> None:
        self._one_of("asymmetric", (False, True))
        self._require(self.dtype in BYTES or not asymmetric, "only int8 weights can be asymmetric")

    def _window(self) -> None:
        self._numbers("data", 4)
        self._numbers("stride", 2, spread=True)
        self._numbers("dilation", 2, spread=True)
        self._numbers("padding", 4, least=0, spread=True)


_OPERATORS: dict[str, type[Workload]] = {}


def _span(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


@dataclass(frozen=True)
class _Convolution(Workload):
    data: Shape
    weight: Shape
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1
    groups: int = 1
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._window()
        self._numbers("weight", 4)
        self._one_of("dtype", FLOATS + BYTES if isinstance(self, Conv2d) else FLOATS)
        whole = isinstance(self.groups, int | np.integer) and self.groups >= 1
        self._require(whole, f"groups must be a whole number of at least 1, not {self.groups!r}")
        object.__setattr__(self, "groups", int(self.groups))
        self._require(self.weight[0] % self.groups == 0, f"{self.groups} groups do not divide weight {self.weight}")
        channels = self.group_inputs * self.groups
        self._require(channels == self.data[1], f"weight {self.weight} reads {channels} channels, data is {self.data}")
        self._require(min(self.output) >= 1, f"the kernel {self.kernel} leaves no output from data {self.data}")

    @property
    def inputs(self) -> dict[str, Shape]:
        return {"data": self.data, "weight": self.weight}

    @property
    def kernel(self) -> Shape:
        """Height and width of the weights."""
        return self.weight[2:]

    @property
    def group_inputs(self) -> int:
        """Input channels of one group."""
        return self.weight[1]

    @property
    def group_outputs(self) -> int:
        """Output channels of one group."""
        return self.output[1] // self.groups


@dataclass(frozen=True)
class Conv2d(_Convolution):
    """A 2-D convolution. `weight` is (outputs, inputs of a group, height, width)."""

    operator = "conv2d"
    pad_value: int = 0
    """What the padding of int8 or uint8 data holds: its zero point."""
    asymmetric: bool = False
    """Whether int8 weights have a zero point for each output channel. Those are a third input."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_asymmetric(self.asymmetric)
        values = {"int8": range(-128, 128), "uint8": range(256)}.get(self.dtype, range(1))
        held = f"from {values[0]} to {values[-1]}" if self.dtype in BYTES else "0"
        self._require(self.pad_value in values, f"pad_value must be {held} for {self.dtype}, not {self.pad_value!r}")
        object.__setattr__(self, "pad_value", int(self.pad_value) if any(self.padding) else 0)

    @property
    def inputs(self) -> dict[str, Shape]:
        return super().inputs | ({"weight_zero_point": self.weight[:1]} if self.asymmetric else {})

    @property
    def output(self) -> Shape:
        size = (
            (self.data[2 + i] + sum(self.padding[i::2]) - _span(self.kernel[i], self.dilation[i])) // self.stride[i] + 1
            for i in range(2)
        )
        return (self.data[0], self.weight[0], *size)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * math.prod(self.weight[1:])


@dataclass(frozen=True)
class Conv2dTranspose(_Convolution):
    """A transposed 2-D convolution. `weight` is (inputs, outputs of a group, height, width)."""

    operator = "conv2d_transpose"
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        self._numbers("output_padding", 2, least=0, spread=True)
        super().__post_init__()

    @property
    def group_inputs(self) -> int:
        return self.weight[0] // self.groups

    @property
    def output(self) -> Shape:
        full = ((self.data[2 + i] - 1) * self.stride[i] + _span(self.kernel[i], self.dilation[i]) for i in range(2))
        size = (extent - sum(self.padding[i::2]) + self.output_padding[i] for i, extent in enumerate(full))
        return (self.data[0], self.weight[1] * self.groups, *size)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.data) * math.prod(self.weight[1:])


@dataclass(frozen=True)
class _Matrices(Workload):
    data: Shape
    weight: Shape
    dtype: str = "float32"

    @property
    def inputs(self) -> dict[str, Shape]:
        return {"data": self.data, "weight": self.weight}

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.data[-1]


@dataclass(frozen=True)
class Dense(_Matrices):
    """`data @ weight.T`, for data (rows, inputs) and weight (outputs, inputs). The weights are packed."""

    operator = "dense"
    asymmetric: bool = False
    """Whether int8 weights have a zero point for each output. Those are a third input."""

    @property
    def inputs(self) -> dict[str, Shape]:
        return super().inputs | ({"weight_zero_point": self.weight[:1]} if self.asymmetric else {})

    def __post_init__(self) -> None:
        self._numbers("data", 2)
        self._numbers("weight", 2)
        self._one_of("dtype", FLOATS + BYTES)
        self._check_asymmetric(self.asymmetric)
        self._require(self.data[1] == self.weight[1], f"data {self.data} and weight {self.weight} differ in length")

    @property
    def output(self) -> Shape:
        return (self.data[0], self.weight[0])


@dataclass(frozen=True)
class Matmul(_Matrices):
    """`data @ weight`, with leading axes that broadcast as in numpy. Both are read where they lie."""

    operator = "matmul"

    def __post_init__(self) -> None:
        self._numbers("data", None)
        self._numbers("weight", None)
        self._one_of("dtype", FLOATS)
        fits = min(len(self.data), len(self.weight)) >= 2 and self.data[-1] == self.weight[-2]
        batches = zip(self.data[-3::-1], self.weight[-3::-1], strict=False)
        fits = fits and all(a == b or 1 in (a, b) for a, b in batches)
        self._require(fits, f"cannot multiply {self.data} by {self.weight}")

    @property
    def output(self) -> Shape:
        return (*np.broadcast_shapes(self.data[:-2], self.weight[:-2]), self.data[-2], self.weight[-1])


@dataclass(frozen=True)
class Pool2d(Workload):
    """Max or average pooling, sized as in ONNX. The overhang of `ceil_mode` is never counted."""

    operator = "pool2d"
    data: Shape
    kernel: Sizes
    kind: str = "max"
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1
    ceil_mode: bool = False
    count_include_pad: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._window()
        self._numbers("kernel", 2, spread=True)
        self._one_of("kind", ("max", "avg"))
        self._one_of("ceil_mode", (False, True))
        self._one_of("count_include_pad", (False, True))
        self._one_of("dtype", FLOATS)
        self._require(min(self.output) >= 1, f"the kernel {self.kernel} leaves no output from data {self.data}")

    def _windows(self, axis: int) -> int:
        size, stride = self.data[2 + axis], self.stride[axis]
        room = size + sum(self.padding[axis::2]) - _span(self.kernel[axis], self.dilation[axis])
        if not self.ceil_mode:
            return int(room // stride + 1)
        count = -(-room // stride) + 1
        return int(count - ((count - 1) * stride >= size + self.padding[axis]))

    @property
    def output(self) -> Shape:
        return (*self.data[:2], self._windows(0), self._windows(1))

    @property
    def flops(self) -> int:
        return math.prod((*self.output, *self.kernel))


@dataclass(frozen=True)
class GlobalPool(Workload):
    """The average, maximum or sum of each channel's image."""

    operator = "global_pool"
    data: Shape
    kind: str = "avg"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._numbers("data", 4)
        self._one_of("kind", ("max", "avg", "sum"))
        self._one_of("dtype", FLOATS)

    @property
    def output(self) -> Shape:
        return (*self.data[:2], 1, 1)

    @property
    def flops(self) -> int:
        return math.prod(self.data)


@dataclass(frozen=True)
class Softmax(Workload):
    """Softmax along one axis. `packed` keeps 4-D data as NCHW16c."""

    operator = "softmax"
    data: Shape
    axis: int = -1
    packed: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._one_of("packed", (False, True))
        self._numbers("data", 4 if self.packed else None)
        self._one_of("axis", range(-len(self.data), len(self.data)))
        self._one_of("dtype", FLOATS)
        object.__setattr__(self, "axis", self.axis % len(self.data))

    @property
    def flops(self) -> int:
        return 5 * math.prod(self.data)


@dataclass(frozen=True)
class Elementwise(Workload):
    """One independent formula an element, given as the epilogue. `packed` keeps 4-D data as NCHW16c."""

    operator = "elementwise"
    data: Shape
    packed: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._one_of("packed", (False, True))
        self._numbers("data", 4 if self.packed else None)
        self._one_of("dtype", (*FLOATS, *INTEGERS, "bool"))

    @property
    def flops(self) -> int:
        return math.prod(self.data)


@dataclass(frozen=True)
class Ragged(Workload):
    """Base of the moves between a padded batch, whose first two axes are `dims`, and `count` of its rows."""

    if TYPE_CHECKING:
        # Each is a field in one of the two classes, and may be a property in the other.
        def __getattr__(self, name: Literal["dims", "count", "index_dtype"]) -> Any: ...  # type: ignore[misc]

    def _ragged(self, least_rank: int) -> None:
        self._numbers("data", None, least=0)
        self._require(len(self.data) >= least_rank, f"data needs {least_rank} or more axes, not the shape {self.data}")
        self._one_of("dtype", (*FLOATS, *INTEGERS))
        self._one_of("index_dtype", ("int64", "int32"))
        self._require(self.rows < 2**31, f"{self.rows} padded rows are past what 32-bit indices reach")

    @property
    def inputs(self) -> dict[str, Shape]:
        return {"data": self.data, "indices": (self.count,)}

    def input_dtype(self, name: str) -> str:
        return self.index_dtype if name == "indices" else self.dtype

    @property
    def rows(self) -> int:
        """Rows of the padded batch. Indices are below this."""
        return int(math.prod(self.dims))

    @property
    def width(self) -> int:
        """Elements in a row."""
        raise NotImplementedError

    @property
    def empty(self) -> bool:
        """Whether there is nothing to move."""
        return 0 in (self.rows, self.count, self.width)

    @property
    def flops(self) -> int:
        return 0


@dataclass(frozen=True)
class FlattenAndUnpad(Ragged):
    """From data (M1, M2, ...) to (count, ...): the rows that run-time indices name, of the first two axes as one."""

    operator = "flatten_and_unpad"
    data: Shape
    count: int
    dtype: str = "float32"
    index_dtype: str = "int64"

    def __post_init__(self) -> None:
        self._ragged(2)
        whole = isinstance(self.count, int | np.integer) and self.count >= 0
        self._require(whole, f"count must be a whole number of indices, not {self.count!r}")
        object.__setattr__(self, "count", int(self.count))
        self._require(self.rows > 0 or self.count == 0, f"every index is out of range for data {self.data}")

    @property
    def dims(self) -> Shape:
        return self.data[:2]

    @property
    def width(self) -> int:
        return math.prod(self.data[2:])

    @property
    def output(self) -> Shape:
        return (self.count, *self.data[2:])


@dataclass(frozen=True)
class PadAndUnflatten(Ragged):
    """From data (K, ...) to (*dims, ...): zero but for the rows that K run-time indices name. Repeats add up."""

    operator = "pad_and_unflatten"
    data: Shape
    dims: Sizes
    dtype: str = "float32"
    index_dtype: str = "int64"

    def __post_init__(self) -> None:
        self._numbers("dims", 2, least=0)
        self._ragged(1)
        self._require(self.rows > 0 or self.count == 0, f"every index is out of range for dims {self.dims}")

    @property
    def count(self) -> int:
        return self.data[0]

    @property
    def width(self) -> int:
        return math.prod(self.data[1:])

    @property
    def output(self) -> Shape:
        return (*self.dims, *self.data[1:])
