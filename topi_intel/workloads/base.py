"""What all workloads have: checked fields, and a form for logs."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..errors import Error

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


def span(taps: int, dilation: int) -> int:
    """The inputs from a window's first tap to its last."""
    return (taps - 1) * dilation + 1
