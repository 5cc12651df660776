"""Sizes that are known only at run time, with an integer's arithmetic.

A `Size` stands wherever a shape has an int. It is kept in one normal form, so `==` says that two sizes are equal
whatever the inputs are, and `!=` that they may differ. A question that only a run can answer raises `OpenSizeError`.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import Error
from ..support.text import printable


class OpenSizeError(Error):
    """Something needs a number where there is an open size."""


@dataclass(frozen=True)
class Symbol:
    """An open dimension: a whole number from 0 up."""

    name: str
    identity: int = 0
    origin: Any = field(default=None, compare=False, repr=False)
    """The compiler's variable for it. `identity` tells those of one name apart."""

    def __str__(self) -> str:
        return printable(self.name)


@dataclass(frozen=True)
class Applied:
    """`//`, `min` or `max` of two sizes, which no polynomial equals."""

    operation: str
    first: int
    second: int

    def __str__(self) -> str:
        if self.operation != "//":
            return f"{self.operation}({self.first}, {self.second})"
        first, second = (f"({text})" if " " in text else text for text in map(str, (self.first, self.second)))
        return f"({first} // {second})"


Atom = Symbol | Applied
Factors = tuple[Atom, ...]


def _operator(own: Callable[[int, int], Any], other: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    """`own` with another size, and `other` with an expression of the compiler's."""

    def method(size: Size, value: Any) -> Any:
        if isinstance(value, Size | numbers.Integral):
            value = value if isinstance(value, Size) else int(value)
            return own(value, size) if swapped else own(size, value)
        if isinstance(value, numbers.Real):
            return size.__index__()
        if hasattr(value, "__array__"):
            return NotImplemented
        return other(value, Size.expression(size)) if swapped else other(Size.expression(size), value)

    return method


def _terms(size: int) -> Iterable[tuple[Factors, int]]:
    return size.terms if isinstance(size, Size) else [((), size)] * bool(size)


@functools.lru_cache(maxsize=4096)
def _atom_key(atom: Atom) -> tuple[str, int]:
    return str(atom), getattr(atom, "identity", 0)


def _total(terms: Iterable[tuple[Factors, int]]) -> int:
    """The normal form: the highest power first, the constant last, and an int if that is all."""
    sums: dict[Factors, int] = collections.defaultdict(int)
    for factors, count in terms:
        sums[tuple(sorted(factors, key=_atom_key))] += count
    kept = sorted(((f, n) for f, n in sums.items() if n), key=lambda term: (-len(term[0]), [*map(_atom_key, term[0])]))
    return Size(tuple(kept)) if kept and kept[0][0] else sums[()]


def of_atom(atom: Atom) -> int:
    """The size that is just one atom."""
    return Size((((atom,), 1),))


def _add(a: int, b: int) -> int:
    return _total([*_terms(a), *_terms(b)])


def _multiply(a: int, b: int) -> int:
    return _total((f + g, m * n) for f, m in _terms(a) for g, n in _terms(b))


def _exactly(size: int, divisor: Size) -> int | None:
    """Long division, if it leaves nothing."""
    (lead, unit), result = divisor.terms[0], 0
    while size != 0:
        factors, count = next(iter(_terms(size)))
        rest = collections.Counter(factors)
        rest.subtract(lead)
        if count % unit or min(rest.values()) < 0:
            return None
        part = _total([(tuple(rest.elements()), count // unit)])
        result, size = result + part, size - part * divisor
    return result


def _quotient(size: int, divisor: int) -> int:
    if isinstance(divisor, Size):
        exact = _exactly(size, divisor)
        return of_atom(Applied("//", size, divisor)) if exact is None else exact
    if not isinstance(size, Size):
        return size // divisor
    if divisor <= 0:
        return -size // -divisor if divisor else 0
    whole = _total((f, n // divisor) for f, n in size.terms if not f or n % divisor == 0)
    rest = size - whole * divisor
    if not isinstance(rest, Size):
        return whole
    if rest.terms[0][1] < 0:
        return whole - (divisor - 1 - rest) // divisor
    if (common := math.gcd(divisor, *(n for f, n in rest.terms if f))) > 1:
        return whole + _total((f, n // common) for f, n in rest.terms) // (divisor // common)
    for (inner, *others), count in (term for term in rest.terms if term[0]):
        if count == 1 and not others and isinstance(inner, Applied) and inner.operation == "//":
            if not isinstance(inner.second, Size):
                return whole + (inner.first + (rest - of_atom(inner)) * inner.second) // (inner.second * divisor)
    return whole + of_atom(Applied("//", rest, divisor))


def _less(a: int, b: int) -> bool:
    low, high = bounds(b - a)
    if low <= 0 < high:
        raise OpenSizeError(f"whether {a} is below {b} is known only at run time")
    return low > 0


class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """A polynomial in open dimensions, their quotients and their extremes. It is true, since it may not be zero."""

    expression: ClassVar[Callable[[Any], Any]]
    """A size in the compiler's own terms; `symbolic` sets it."""

    def __init__(self, terms: tuple[tuple[Factors, int], ...]) -> None:
        self.terms = terms

    __add__ = _operator(_add, operator.add)
    __radd__ = _operator(_add, operator.add, swapped=True)
    __sub__ = _operator(lambda a, b: a + -b, operator.sub)
    __rsub__ = _operator(lambda a, b: a + -b, operator.sub, swapped=True)
    __mul__ = _operator(_multiply, operator.mul)
    __rmul__ = _operator(_multiply, operator.mul, swapped=True)
    __floordiv__ = _operator(_quotient, operator.floordiv)
    __rfloordiv__ = _operator(_quotient, operator.floordiv, swapped=True)
    __mod__ = _operator(lambda a, b: a - a // b * b, operator.mod)
    __rmod__ = _operator(lambda a, b: a - a // b * b, operator.mod, swapped=True)
    __truediv__ = _operator(lambda a, b: int(a) / int(b), operator.truediv)
    __rtruediv__ = _operator(lambda a, b: int(a) / int(b), operator.truediv, swapped=True)
    __lt__ = _operator(_less, operator.lt)
    __gt__ = _operator(lambda a, b: _less(b, a), operator.gt)
    __le__ = _operator(lambda a, b: not _less(b, a), operator.le)
    __ge__ = _operator(lambda a, b: not _less(a, b), operator.ge)

    def astype(self, dtype: str) -> Any:
        """As an expression of the compiler's."""
        return Size.expression(self).astype(dtype)

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __index__(self) -> int:
        raise OpenSizeError(f"it needs a fixed size in the place of {self}")

    def __tvm_ffi_object__(self) -> Any:
        return Size.expression(self)

    def __repr__(self) -> str:
        def term(factors: Factors, count: int) -> str:
            parts = [str(abs(count))] * (abs(count) != 1 or not factors) + [*map(str, factors)]
            return f"{'-' if count < 0 else '+'} {' * '.join(parts)}"

        return " ".join(term(*each) for each in self.terms).removeprefix("+ ")


def text(size: int) -> str:
    """A count for a message."""
    return str(size) if isinstance(size, Size) else f"{size:,}"


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As in numpy. An open size goes only with itself and with 1."""
    axes = [set(along) - {1} for along in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    if any(len(along) > 1 for along in axes):
        raise Error(f"the shapes {', '.join(str(tuple(shape)) for shape in shapes)} do not broadcast together")
    return tuple(along.pop() if along else 1 for along in reversed(axes))


def symbol(name: str) -> int:
    """An open dimension."""
    return of_atom(Symbol(name))


def as_symbol(size: int) -> Symbol | None:
    """The open dimension that a size is, if it is no more than that."""
    atom = size.terms[0][0][0] if isinstance(size, Size) else None
    return atom if isinstance(atom, Symbol) and size == of_atom(atom) else None


def is_open(*sizes: object) -> bool:
    """Whether any is known only at run time."""
    return any(isinstance(size, Size) for size in sizes)


def bounds(size: int) -> tuple[float, float]:
    """Numbers that the size never goes below, and above."""
    low = high = 0.0
    for factors, count in _terms(size):
        ends = [float(count)]
        for atom in factors:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in _atom_bounds(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return 0, math.inf
    (low, high), second = bounds(atom.first), bounds(atom.second)
    if atom.operation != "//":
        pick = min if atom.operation == "min" else max
        return pick(low, second[0]), pick(high, second[1])
    if isinstance(atom.second, Size):
        return (0, high) if min(low, second[0]) >= 0 else (-math.inf, math.inf)
    low, high = (end // atom.second if math.isfinite(end) else end for end in (low, high))
    return low, high


def _extreme(operation: str, a: int, b: int) -> int:
    low, high = bounds(b - a) if is_open(a, b) else (b - a, b - a)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (operation == "min") else b
    return of_atom(Applied(operation, *sorted((a, b), key=str)))


def smaller(a: int, b: int) -> int:
    """`min`, for sizes that may be open."""
    return _extreme("min", a, b)


def larger(a: int, b: int) -> int:
    """`max`, for sizes that may be open."""
    return _extreme("max", a, b)


def greatest(sizes: Iterable[int]) -> int:
    """`max` of many, without those that are sure to be passed."""
    kept: list[int] = []
    for size in sizes:
        if all(larger(size, other) != other for other in kept):
            kept = [*(other for other in kept if larger(size, other) != size), size]
    return functools.reduce(larger, kept)


def capped(limit: int, size: int) -> int:
    """A fixed number: `limit`, or the size if that is sure to be less."""
    return int(min(limit, bounds(size)[1] if isinstance(size, Size) else size))


def below(size: int, limit: int) -> bool:
    """Whether a size is below a limit whatever the inputs are."""
    return bounds(size - limit)[1] < 0 if is_open(size, limit) else size < limit


_OPERATIONS: dict[str, Callable[[int, int], int]] = {"//": _quotient, "min": smaller, "max": larger}


def rebuilt(size: int, value: Callable[[Symbol], int]) -> int:
    """The size with `value` in the place of each open dimension."""

    def atom(each: Atom) -> int:
        if isinstance(each, Symbol):
            return value(each)
        first, second = rebuilt(each.first, value), rebuilt(each.second, value)
        return 0 if each.operation == "//" and second == 0 else _OPERATIONS[each.operation](first, second)

    return sum(count * math.prod(map(atom, factors)) for factors, count in _terms(size))


def at(size: int, values: Mapping[str, int]) -> int:
    """The size where the dimensions of these names have these values."""
    return rebuilt(size, lambda each: values.get(each.name, of_atom(each))) if isinstance(size, Size) else size


def atoms_of(*sizes: int) -> list[Atom]:
    """The factors of the sizes' terms."""
    return list(dict.fromkeys(atom for size in sizes for factors, _ in _terms(size) for atom in factors))


def symbols_of(*sizes: int) -> list[Symbol]:
    """The open dimensions that sizes depend on."""
    nested = ([atom] if isinstance(atom, Symbol) else symbols_of(atom.first, atom.second) for atom in atoms_of(*sizes))
    return list(dict.fromkeys(each for found in nested for each in found))


def to_json(size: Any) -> Any:
    """An open size as `{"sum": [[count, factor, ...], ...]}`, in which a factor is a name or an operation's list."""
    if not isinstance(size, Size):
        return size

    def factor(atom: Atom) -> Any:
        return atom.name if isinstance(atom, Symbol) else [atom.operation, to_json(atom.first), to_json(atom.second)]

    return {"sum": [[count, *map(factor, factors)] for factors, count in size.terms]}


def from_json(value: Any) -> Any:
    """The inverse of `to_json`."""
    if not isinstance(value, Mapping):
        return value

    def factor(atom: Any) -> int:
        return symbol(atom) if isinstance(atom, str) else _OPERATIONS[atom[0]](*map(from_json, atom[1:]))

    try:
        return sum(operator.index(count) * math.prod(map(factor, factors)) for count, *factors in value["sum"])
    except (KeyError, IndexError, TypeError, ValueError):
        raise Error(f"{value!r} is not a size") from None


def detached(size: int) -> int:
    """The size on names alone, with nothing of the compiler's."""
    return rebuilt(size, lambda each: symbol(each.name)) if isinstance(size, Size) else size


@dataclass(frozen=True)
class Need:
    """What a run's sizes must meet: `low <= size <= high`, where None is no bound."""

    size: int
    low: int | None
    high: int | None
    message: str

    @property
    def certain(self) -> bool:
        """Whether any sizes meet it."""
        gaps = [b - a for a, b in ((self.low, self.size), (self.size, self.high)) if a is not None and b is not None]
        return all(bounds(gap)[0] >= 0 for gap in gaps)

    def detached(self) -> Need:
        """As the function of that name."""
        return Need(*map(detached, (self.size, self.low, self.high)), self.message)  # type: ignore[arg-type, call-arg]
