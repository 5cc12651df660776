"""A plan with open dimensions, at the sizes of one call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import Error
from ..shapes import sizes
from ..shapes.sizes import Need
from ..support.text import axes_advice, declared_text, fits, printable
from .plan import Port

T = TypeVar("T")
Values = Mapping[str, int]
"""The size of each open dimension, by its name."""

_EXAMPLE_PICTURE, _EXAMPLE_LENGTH = 224, 128


def substitution(part: T, wanted: Callable[[Any], bool]) -> Callable[[Callable[[Any], Any]], T] | None:
    """What rebuilds nested tuples and dataclasses with each `wanted` leaf mapped; None if there is no such leaf."""
    if wanted(part):
        return lambda function: function(part)
    if isinstance(part, tuple):
        items, make = list(part), lambda *items: items
    elif dataclasses.is_dataclass(part):
        items, make = [getattr(part, field.name) for field in dataclasses.fields(part)], type(part)  # type: ignore[assignment]
    else:
        return None
    changing = [(index, own) for index, item in enumerate(items) if (own := substitution(item, wanted))]

    def rebuild(function: Callable[[Any], Any]) -> Any:
        new = items.copy()
        for index, own in changing:
            new[index] = own(function)
        return make(*new)

    return rebuild if changing else None


def sizer(part: T) -> Callable[[Values], T]:
    """What gives a plan, or any part of one, at the sizes of a call."""
    rebuild = substitution(part, sizes.is_open)
    return lambda values: rebuild(functools.cache(lambda size: sizes.at(size, values))) if rebuild else part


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
            raise Error(f"input {port.name!r} has shape {tuple(shape)}, but the model takes {takes}; {advice}")
        for own, size in zip(port.shape, shape, strict=True):
            if each := sizes.as_symbol(own):
                found.setdefault(each.name, size)
    for port, shape in zip(ports, shapes, strict=True):
        for axis, (own, size) in enumerate(zip(port.shape, shape, strict=True)):
            if (expected := sizes.at(own, found)) != size:
                raise Error(
                    f"the inputs' dimensions disagree: axis {axis} of {port.name!r} is {size}, but it must be {own}, "
                    f"which is {expected} in {_sources(ports, own)}"
                )
    return found


def _sources(ports: Sequence[Port], size: int) -> str:
    """The inputs that a size was read from."""
    firsts = (next(p for p in ports if sizes.of_atom(each) in p.shape) for each in sizes.symbols_of(size))
    return " and ".join(dict.fromkeys(repr(port.name) for port in firsts))


def check_needs(needs: Sequence[Need], values: Values) -> None:
    """Refuse sizes that the model cannot take."""
    for need in needs:
        size, low, high = (None if x is None else sizes.at(x, values) for x in (need.size, need.low, need.high))
        if (low is not None and size < low) or (high is not None and size > high):  # type: ignore[operator]
            given = ", ".join(f"{printable(name)} = {value}" for name, value in values.items())
            limit = f"{low}" if low == high else f"at least {low}" if high is None else f"at most {high}"
            raise Error(f"the model cannot take {given}: {need.message} (a size that must be {limit} is {size})")


def example_values(shapes: Iterable[Sequence[int]]) -> dict[str, int]:
    """For a run that is given no inputs: a batch of one, of pictures or of sequences of a usual size."""
    values: dict[str, int] = {}
    for shape in shapes:
        picture = len(shape) == 4 and shape[1] in (1, 3) and sizes.is_open(shape[3])
        for axis, each in enumerate(map(sizes.as_symbol, shape)):
            if each is not None:
                values.setdefault(each.name, 1 if axis == 0 else _EXAMPLE_PICTURE if picture else _EXAMPLE_LENGTH)
    return values


def example_ports(ports: Sequence[Port], given: Mapping[str, Sequence[int | None]] | None = None) -> tuple[Port, ...]:
    """The inputs at `example_values`, but for what is given of their shapes."""
    values, named = example_values(port.shape for port in ports), {port.name: port for port in ports}
    for name, shape in (given or {}).items():
        if name not in named:
            raise Error(f"a shape is given for {name!r}, and the model's inputs are {', '.join(map(repr, named))}")
        own = named[name].shape
        pairs = [(each, size) for each, size in zip(own, shape, strict=False) if size is not None]
        if len(shape) != len(own) or any(each != size for each, size in pairs if not sizes.is_open(each)):
            raise Error(f"the shape given for {name!r} is {declared_text(shape)}, but the model takes {own}")
        values |= {symbol.name: size for each, size in pairs if (symbol := sizes.as_symbol(each))}
    return sizer(tuple(ports))(values)
