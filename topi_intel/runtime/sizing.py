"""A plan with open dimensions, at the sizes of one call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from ..errors import Error
from ..shapes import sizes
from ..shapes.sizes import Need
from ..support.text import axes_advice, declared_text, fits, printable
from .plan import Port

T = TypeVar("T")
Values = Mapping[str, int]
"""The size of each open dimension, by its name."""

_EXAMPLE_PICTURE, EXAMPLE_LENGTH = 224, 128


class SizeError(Error):
    """A plan cannot take a call's sizes."""


def fields_of(part: Any) -> list[Any] | None:
    """What a tuple, a dataclass or a step is made from; None for anything else."""
    if isinstance(part, tuple):
        return list(part)
    if isinstance(part, msgspec.Struct):
        return list(msgspec.structs.astuple(part))
    return [getattr(part, each.name) for each in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else None


class _Source:
    """Python that builds a part of a plan. It holds only numbers and names of its own: all else is in `constants`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._known: dict[Any, str] = {}

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def part(self, part: Any) -> str | None:
        """None if nothing in it is open."""
        if sizes.is_open(part):
            return self._size(part)
        fields = fields_of(part) or []
        texts = [self.part(each) for each in fields]
        if not any(texts):
            return None
        listed = "".join(f"{text or self.constant(each)}, " for text, each in zip(texts, fields, strict=True))
        return f"({listed})" if isinstance(part, tuple) else f"{self.constant(type(part))}({listed})"

    def _size(self, size: Any) -> str:
        """Of a number, a size or an atom. Each is worked out once."""
        if not isinstance(size, sizes.Size | sizes.Symbol | sizes.Applied):
            return str(int(size))
        if size not in self._known:
            if isinstance(size, sizes.Symbol):
                text = f"values[{self.constant(size.name)}]"
            elif isinstance(size, sizes.Applied):
                a, b = self._size(size.first), self._size(size.second)
                picks = {"min": f"{a} if {a} < {b} else {b}", "max": f"{a} if {a} > {b} else {b}"}
                text = picks.get(size.operation, f"{a} // {b} if {b} else 0")
            else:
                text = " + ".join(" * ".join(map(self._size, (count, *factors))) for factors, count in size.terms)
            self._known[size] = f"s{len(self._known)}"
            self.lines.append(f"{self._known[size]} = {text}")
        return self._known[size]


def sizer(part: T) -> Callable[[Values], T]:
    """What gives a plan, or any part of one, at the sizes of a call: one compiled function for all its formulas."""
    source = _Source()
    if (result := source.part(part)) is None:
        return lambda _: part
    exec("\n    ".join(["def sized(values):", *source.lines, f"return {result}"]), source.constants)
    return source.constants["sized"]


def dimensions(ports: Sequence[Port]) -> list[str]:
    """The names of the inputs' open dimensions."""
    return [each.name for each in sizes.symbols_of(*(size for port in ports for size in port.shape))]


def values_of(ports: Sequence[Port], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The open dimensions of inputs of these shapes."""
    found: dict[str, int] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if not fits(shape, port.shape):
            advice = axes_advice(shape, port.shape) or "only its open dimensions can vary"
            takes = declared_text(port.shape)
            raise SizeError(f"input {port.name!r} has shape {tuple(shape)}, but the model takes {takes}; {advice}")
        for own, size in zip(port.shape, shape, strict=True):
            if each := sizes.as_symbol(own):
                found.setdefault(each.name, size)
    for port, shape in zip(ports, shapes, strict=True):
        for axis, (own, size) in enumerate(zip(port.shape, shape, strict=True)):
            if (expected := sizes.at(own, found)) != size:
                raise SizeError(
                    f"the inputs' dimensions disagree: axis {axis} of {port.name!r} is {size}, but it must be {own}, "
                    f"which is {expected} in {_sources(ports, own)}"
                )
    return found


def values_reader(ports: Sequence[Port]) -> Callable[[Sequence[Sequence[int]]], dict[str, int]]:
    """A quick `values_of` for one model."""
    symbols = ((sizes.as_symbol(size), n, axis) for n, port in enumerate(ports) for axis, size in enumerate(port.shape))
    places = {each.name: (index, axis) for each, index, axis in symbols if each}
    expected = sizer(tuple(port.shape for port in ports))

    def read(shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        with contextlib.suppress(IndexError):
            values = {name: shapes[index][axis] for name, (index, axis) in places.items()}
            if expected(values) == tuple(shapes):
                return values
        return values_of(ports, shapes)

    return read


def _sources(ports: Sequence[Port], size: int) -> str:
    """The inputs that a size was read from."""
    firsts = (next(p for p in ports if sizes.of_atom(each) in p.shape) for each in sizes.symbols_of(size))
    return " and ".join(dict.fromkeys(repr(port.name) for port in firsts))


def needs_checker(needs: Sequence[Need]) -> Callable[[Values], None]:
    """What refuses sizes that the model cannot take."""
    sized = sizer(tuple((need.size, need.low, need.high) for need in needs))

    def check(values: Values) -> None:
        for need, (size, low, high) in zip(needs, sized(values), strict=True):
            if (low is not None and size < low) or (high is not None and size > high):
                own = {each.name for each in sizes.symbols_of(need.size, need.low or 0, need.high or 0)}
                given = ", ".join(f"{printable(name)} = {value}" for name, value in values.items() if name in own)
                limit = f"{low}" if low == high else f"at least {low}" if high is None else f"at most {high}"
                fault = f"{need.message} (a size that must be {limit} is {size})"
                raise SizeError(f"the model cannot take {given or 'these inputs'}: {fault}")

    return check


def check_needs(needs: Sequence[Need], values: Values) -> None:
    """As `needs_checker`, for one set of sizes."""
    needs_checker(needs)(values)


def example_values(shapes: Iterable[Sequence[int]]) -> dict[str, int]:
    """For a run that is given no inputs: a batch of one, of pictures or of sequences of a usual size."""
    values: dict[str, int] = {}
    for shape in (shapes := list(shapes)):
        picture = len(shape) == 4 and shape[1] in (1, 3) and sizes.is_open(shape[3])
        for axis, each in enumerate(map(sizes.as_symbol, shape)):
            if each is not None:
                values.setdefault(each.name, 1 if axis == 0 else _EXAMPLE_PICTURE if picture else EXAMPLE_LENGTH)
    # A dimension may occur in formulas alone.
    names = (each.name for shape in shapes for each in sizes.symbols_of(*shape))
    return dict.fromkeys(names, _EXAMPLE_PICTURE) | values


def example_ports(
    ports: Sequence[Port], given: Mapping[str, Sequence[int | None]] | None = None, fixed: Values | None = None
) -> tuple[Port, ...]:
    """The inputs at `example_values`, but for what is given of their shapes, and the dimensions that are `fixed`."""
    values, named = example_values(port.shape for port in ports), {port.name: port for port in ports}
    for name in (fixed or {}).keys() - values.keys():
        raise Error(f"a size is given for {name!r}, and the model's open dimensions are {', '.join(map(repr, values))}")
    values |= fixed or {}
    for name, shape in (given or {}).items():
        if name not in named:
            raise Error(f"a shape is given for {name!r}, and the model's inputs are {', '.join(map(repr, named))}")
        own = named[name].shape
        pairs = [(each, size) for each, size in zip(own, shape, strict=False) if size is not None]
        if len(shape) != len(own) or any(each != size for each, size in pairs if not sizes.is_open(each)):
            raise Error(f"the shape given for {name!r} is {declared_text(shape)}, but the model takes {own}")
        values |= {symbol.name: size for each, size in pairs if (symbol := sizes.as_symbol(each))}
    return sizer(tuple(ports))(values)
