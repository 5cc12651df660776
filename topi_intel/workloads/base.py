"""What all workloads have: checked fields, slots, a reference, and a form for logs."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import ml_dtypes  # noqa: F401 (Slots name its types.)
import numpy as np

from .. import registry
from ..dtypes import BYTES as BYTES
from ..dtypes import DTYPES, kind_of
from ..dtypes import FLOATS as FLOATS
from ..dtypes import INTEGERS as INTEGERS
from ..errors import Error
from ..shapes import sizes
from .draws import Draw

Shape = tuple[int, ...]
if TYPE_CHECKING:
    Sizes = Any  # Given as a number or a sequence; a tuple from then on.
else:
    Sizes = int | Sequence[int]

TYPICAL = 448
"""Tokens, or rows and columns of a picture, that an open model's configs are chosen for."""
IMAGE = {"data": (0, 2, 3)}
"""The axes of an image that may be open."""


@dataclass(frozen=True)
class Slot:
    """One input or result of an operator, and what the passes may do with it."""

    name: str
    shape: Shape
    dtype: str
    role: Literal["data", "weight", "parameter", "index"] = "data"
    """A template packs a `weight`, at compile time if it is a constant. It reads the others as they lie."""
    through: Literal["nothing", "pixels", "moves", "formulas"] = "nothing"
    """What the kernel may compute as it reads, so that it is never stored: moves that keep each pixel's channels,
    any move, or any elementwise formula."""
    dequantizes: bool = False
    """Whether the kernel may read bytes, and dequantise each as it goes."""
    narrows: bool = False
    """Whether float16 gains enough to convert it. Else the operator runs in float16 only if its data comes so."""
    bounds: tuple[int, int, str] | None = None
    """For an index: the least value, one past the greatest, and the error of a run that gives another."""


@dataclass(frozen=True)
class Workload:
    """Base of the operators that have a schedule template."""

    operator: ClassVar[str]
    applies_softmax: ClassVar[bool] = False
    """Whether it takes a mask's huge negative numbers to zero. Its inputs after the third are then such masks."""
    _unwritten: ClassVar[tuple[str, ...]] = ()
    """Fields that logs hold only where they are not zero."""
    _open: ClassVar[Mapping[str, tuple[int, ...] | None]] = {}
    """The axes of each field that may be an open `Size`; None for all."""
    if TYPE_CHECKING:
        data: Shape = dataclasses.field(init=False)

        @property
        def dtype(self) -> str: ...

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The inputs, in order. The first is the one that may be packed as NCHW16c."""
        return (Slot("data", self.data, self.dtype),)

    @property
    def results(self) -> tuple[Slot, ...]:
        """The results, in order. The first is `output`, and takes the epilogue."""
        return (Slot("output", self.output, self.output_dtype),)

    @property
    def inputs(self) -> dict[str, Shape]:
        """The inputs' shapes by name, in order."""
        return {slot.name: slot.shape for slot in self.slots}

    def input_dtype(self, name: str) -> str:
        """The type of one of `inputs`."""
        return {slot.name: slot.dtype for slot in self.slots}[name]

    @property
    def output_dtype(self) -> str:
        """The first result's type, before any epilogue."""
        return self.dtype

    @property
    def output(self) -> Shape:
        """The first result's shape."""
        return self.data

    @property
    def flops(self) -> int:
        """Operations of the direct algorithm, a multiply-add counting as two."""
        raise NotImplementedError

    def reference(self, *args: Any, **inputs: Any) -> Any:
        """The result in numpy, or a tuple of several. It is given each slot by name, floats as float64."""
        raise NotImplementedError(f"{type(self).__name__} has no reference")

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        """A small random workload, for property tests. It may raise `Error`, and is then drawn again."""
        raise NotImplementedError(f"{cls.__name__} has no examples")

    def expected(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Each result of `reference`, on arrays of the slots' own types."""
        arrays = {slot.name: np.asarray(inputs[slot.name]) for slot in self.slots}
        results = self.reference(
            **{n: a.astype(np.float64) if kind_of(a.dtype) == "f" else a for n, a in arrays.items()}
        )
        return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """A random array for each slot."""
        return {slot.name: self._sample(slot, rng).astype(slot.dtype) for slot in self.slots}

    def _sample(self, slot: Slot, rng: np.random.Generator) -> np.ndarray:
        if slot.bounds is not None:
            return rng.integers(slot.bounds[0], max(slot.bounds[1], slot.bounds[0] + 1), slot.shape)
        if kind_of(slot.dtype) != "f":
            kind = DTYPES[slot.dtype]
            return rng.integers(int(kind.highest - kind.lowest) + 1 if kind.bits == 8 else 100, size=slot.shape)
        # Weights are scaled so that results stay near 1, however long the sum.
        terms = max(1, self.flops / 2 / max(1, math.prod(self.output))) if slot.name == "weight" else 1
        return np.asarray(rng.standard_normal(slot.shape, np.float32) / np.float32(math.sqrt(terms)))

    @property
    def tolerance(self) -> float:
        """The error that a right kernel stays within, as a share of the largest result."""
        return {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-2}.get(self.dtype, 0.0)

    def for_layout(self, packed: bool) -> Workload:
        """The workload that runs in this one's place, once it is known whether its first input comes as NCHW16c."""
        return self

    def at_precision(self, precision: str) -> Workload:
        """The workload that runs in this one's place. Only float32 gives way to a 16-bit type."""
        return dataclasses.replace(self, dtype=precision) if self.dtype == "float32" else self  # type: ignore[call-arg]

    @property
    def symbols(self) -> list[sizes.Symbol]:
        """The open dimensions that it depends on."""
        fields = (value if isinstance(value, tuple) else [value] for value in vars(self).values())
        return sizes.symbols_of(*(size for field in fields for size in field if isinstance(size, sizes.Size)))

    def with_sizes(self, value: Callable[[sizes.Symbol], int]) -> Self:
        """The workload with `value` in the place of each open dimension."""

        def sized(size: Any) -> Any:
            return sizes.rebuilt(size, value) if sizes.is_open(size) else size

        return type(self)(**{name: _each(sized, own) for name, own in vars(self).items()}) if self.symbols else self

    @property
    def varying_rows(self) -> int:
        """The size whose smallness calls for another config, if there is one: a product's rows, or the queries."""
        return 1

    def with_rows(self, rows: int) -> Self:
        """The workload with about so many `varying_rows`. Of their open dimensions, all but the last become 1."""
        values = dict.fromkeys(sizes.symbols_of(self.varying_rows), 1)
        for last in [*values][-1:]:
            values[last] = max(1, rows // max(1, sizes.rebuilt(self.varying_rows, values.__getitem__)))
        if 2 * sizes.rebuilt(self.varying_rows, values.__getitem__) < rows:  # Such as a picture's patches: all grow.
            side = bisect.bisect_left(
                range(2**16), rows, 1, key=lambda n: sizes.rebuilt(self.varying_rows, lambda _: n)
            )
            values = dict.fromkeys(values, side)
        return self.with_sizes(lambda each: values.get(each, sizes.of_atom(each)))

    def typical(self) -> Self:
        """The workload that estimates are made for: one of a batch, and `TYPICAL` along other open dimensions.

        A matrix has that many rows in all, be they a batch times a length.
        """
        shape = self.slots[0].shape
        batch = sizes.symbols_of(shape[0]) if len(shape) > 2 else []
        batch = [each for each in batch if each not in sizes.symbols_of(*shape[1:])]
        try:
            own = self.with_rows(TYPICAL) if len(shape) == 2 else self
            return own.with_sizes(lambda each: 1 if each in batch else TYPICAL)
        except Error:  # A formula, such as a batch less one, comes to nothing there. Each size then stands for itself.
            fields = vars(self).items()
            return type(self)(
                **{name: _each(lambda x: TYPICAL if sizes.is_open(x) else x, own) for name, own in fields}
            )

    def covers(self, other: Workload) -> bool:
        """Whether another workload is this one at some sizes, as far as the fixed fields tell."""

        def fits(own: Any, given: Any) -> bool:
            if isinstance(own, tuple):
                return len(own) == len(given) and all(map(fits, own, given))
            return sizes.is_open(own) or bool(own == given)

        return type(other) is type(self) and all(map(fits, vars(self).values(), vars(other).values()))

    def needs(self) -> list[sizes.Need]:
        """What its open sizes must meet. An empty result is not computed; any other needs something to read."""
        some = sizes.smaller(math.prod(self.output), 1)
        given = dict.fromkeys(size for slot in self.slots for size in slot.shape if size not in self.output)
        message = f"a {self.operator} layer would have an empty input"
        return [sizes.Need(size, some, None, message) for size in given if sizes.is_open(size)]

    def _window_needs(self) -> list[sizes.Need]:
        message = f"the image is smaller than a window of a {self.operator} layer"
        return [sizes.Need(size, 1, None, message) for size in (*self.data[2:], *self.output[2:])]

    def to_json(self) -> dict[str, Any]:
        """The form that tuning logs and saved models hold."""
        fields = {name: _each(sizes.to_json, value, list) for name, value in vars(self).items()}
        fields = {name: value for name, value in fields.items() if value or name not in self._unwritten}
        return {"operator": self.operator, **fields}

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> Workload:
        """The inverse of `to_json`."""
        fields = {name: _each(sizes.from_json, value) for name, value in record.items()}
        name = fields.pop("operator", None)
        if not isinstance(name, str) or (kind := registry.workload(name)) is None:
            known = ", ".join(registry.operator_names())
            raise Error(f"unknown operator {name!r}; install or import the package that defines it, or use: {known}")
        try:
            return kind(**fields)
        except TypeError as error:
            raise Error(f"bad fields for {name}: {error}") from None

    def __init_subclass__(cls) -> None:
        if "operator" in vars(cls):
            registry.add_workload(cls)

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise Error(f"{type(self).__name__}: {problem}")

    def _numbers(self, field: str, count: int | None, *, least: int = 1, spread: bool = False) -> None:
        """Store a field as a tuple of `count` integers. With `spread`, a shorter one is repeated."""
        given, may_be_open = getattr(self, field), self._open.get(field, ())

        def number(axis: int, value: Any) -> int:
            stays = sizes.is_open(value) and (may_be_open is None or axis in may_be_open)
            return value if stays else operator.index(value)  # type: ignore[no-any-return]

        try:
            values = tuple(itertools.starmap(number, enumerate([given] if spread and np.ndim(given) == 0 else given)))
        except (TypeError, ValueError):
            raise Error(f"{type(self).__name__}: {field} must hold whole numbers, not {given!r}") from None
        if spread and count and len(values) in (1, 2):
            values *= count // len(values)
        self._require(count in (None, len(values)), f"{field} needs {count} numbers, not {given!r}")
        enough = not any(sizes.below(value, least) for value in values)
        self._require(enough, f"{field} must be at least {least}, not {given!r}")
        object.__setattr__(self, field, values)

    def _one_of(self, field: str, allowed: Sequence[object]) -> None:
        given = getattr(self, field)
        self._require(given in allowed, f"{field} must be one of {', '.join(map(str, allowed))}, not {given!r}")
        object.__setattr__(self, field, allowed[allowed.index(given)])

    def _finite(self, *fields: str) -> None:
        """Store fields as floats. A log can hold neither NaN nor an infinity."""
        for field in fields:
            given = getattr(self, field)
            finite = isinstance(given, numbers.Real) and math.isfinite(given)
            self._require(finite, f"{field} must be a finite number, not {given!r}")
            object.__setattr__(self, field, float(given))

    def _check_asymmetric(self, asymmetric: bool) -> None:
        self._one_of("asymmetric", (False, True))
        self._require(self.dtype in BYTES or not asymmetric, "only int8 weights can be asymmetric")

    def _window(self) -> None:
        self._numbers("data", 4)
        self._numbers("stride", 2, spread=True)
        self._numbers("dilation", 2, spread=True)
        self._numbers("padding", 4, least=0, spread=True)


def _each(function: Callable[[Any], Any], value: Any, sequence: Callable[[Any], Any] = tuple) -> Any:
    return sequence(map(function, value)) if isinstance(value, tuple | list) else function(value)


def span(taps: int, dilation: int) -> int:
    """The inputs from a window's first tap to its last."""
    return (taps - 1) * dilation + 1


def ceil_padding(span: int, stride: int, after: int) -> int:
    """The padding that rounds a count of windows up, short of one that would start in the padding behind the data."""
    return max(min(after + stride, span), after) - 1


def window_count(size: int, span: int, stride: int, before: int, after: int, ceil_mode: bool = False) -> int:
    """Outputs along one axis."""
    after = ceil_padding(span, stride, after) if ceil_mode else after
    return (size + before + after - span) // stride + 1


def product_slots(workload: Any, through: Literal["pixels", "moves"], asymmetric: bool) -> tuple[Slot, ...]:
    """Data and weights to pack. Those of bytes are int8, and may have a zero point for each output."""
    dtype = "int8" if workload.dtype in BYTES else workload.dtype
    data = Slot("data", workload.data, workload.dtype, through=through, narrows=True)
    weight = Slot("weight", workload.weight, dtype, "weight", "moves", narrows=True)
    return (data, weight, Slot("weight_zero_point", workload.weight[:1], dtype, "parameter"))[: 2 + asymmetric]


def centred(weight: np.ndarray, zero_points: np.ndarray | None) -> np.ndarray:
    """Weights in float64, less each output's zero point."""
    return np.asarray((weight.astype(np.float64).T - (0 if zero_points is None else zero_points)).T)


def taps(window: Any, data: np.ndarray, fill: float) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each kernel position, the inputs that all outputs see there."""
    (top, left, _, _), (_, _, height, width) = window.padding, window.output
    spans = [
        size * step + k * d
        for size, step, k, d in zip((height, width), window.stride, window.kernel, window.dilation, strict=True)
    ]
    padded = np.pad(data, [(0, 0), (0, 0), (top, spans[0]), (left, spans[1])], constant_values=fill)
    for y, x in itertools.product(*map(range, window.kernel)):
        shifted = padded[:, :, y * window.dilation[0] :: window.stride[0], x * window.dilation[1] :: window.stride[1]]
        yield y, x, shifted[:, :, :height, :width]
