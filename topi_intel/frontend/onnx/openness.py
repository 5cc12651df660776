"""What an import learns about open sizes: the conditions on them, which are the same, and what it has assumed."""

import collections
import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ...errors import Error
from ...runtime.steps import negative_part
from ...shapes import sizes
from ...shapes.sizes import Need, Symbol
from ...shapes.symbolic import new_dimension

COMMON = "common"
"""The assumption that no open size is a 1 that broadcasts, and that no element is sliced from an empty axis."""


class ImportAgain(Exception):
    """What has been converted so far rests on a wrong guess."""


@dataclass
class _Facts:
    """What holds in one graph: the model's own, a branch, or a loop's body."""

    needs: list[Need] = field(default_factory=list)
    solved: dict[Symbol, int] = field(default_factory=dict)
    reasons: dict[Symbol, str] = field(default_factory=dict)
    same: dict[int, int] = field(default_factory=dict)


class Openness:
    """Where two sizes must be equal, a first import reshapes one to the other. A second one has them equal at once.

    `denied` are the assumptions that this form of the model must do without.
    """

    def __init__(self, denied: frozenset[Hashable] = frozenset()) -> None:
        self.inputs: list[Symbol] = []
        """The inputs' open dimensions, in order."""
        self.dimensions: list[Symbol] = []
        """Those, and then the computed sizes that have a value by now."""
        self.signed: dict[int, tuple[int, int]] = {}
        """For a number that is read from the device, how far it is above zero and below."""
        self.assumed: dict[Hashable, bool] = {}
        """Each assumption, and whether it is likely to fail."""
        self.is_needed = True
        """False if it does without `COMMON`, and the last import has found no place where that matters."""
        self._denied, self._guesses = denied, set[Hashable]()
        self._facts: dict[Hashable, _Facts] = collections.defaultdict(_Facts)
        self._path: tuple[Hashable, ...] = ()
        self._symbols: dict[Hashable, Symbol] = {}
        self._names: set[str] = set()
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._imports, self._learned = 0, True

    def wants_import(self) -> bool:
        """Whether to import, or to do so again. The last import is one that finds no dimension to do away with."""
        return self._learned or (self._imports == 1 and any(facts.same for facts in self._facts.values()))

    def begin(self, shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """Start an import. Returns the inputs' shapes, without the dimensions that follow from others."""
        self._imports, self._learned, self.is_needed = self._imports + 1, False, COMMON not in self._denied
        self._seen.clear()
        self._names.update(each.name for shape in shapes for each in sizes.symbols_of(*shape))
        solved = [tuple(map(self.solved, shape)) for shape in shapes]
        self.inputs = sizes.symbols_of(*(size for shape in solved for size in shape))
        self.dimensions = list(self.inputs)
        return solved

    def assumes(self, assumption: Hashable, likely_to_fail: bool = False) -> bool:
        """Whether to take the common case for granted. If so, the caller must require it of each run."""
        self.is_needed |= assumption == COMMON
        if assumption not in self._denied:
            self.assumed[assumption] = self.assumed.get(assumption, False) or likely_to_fail
        return assumption not in self._denied

    def is_refuted(self, guess: Hashable) -> bool:
        return guess in self._guesses

    def refute(self, guesses: Sequence[Hashable]) -> None:
        """Start again, and forget what was learned from these guesses."""
        self._guesses.update(guesses)
        self._facts.clear()
        self._imports, self._learned = 0, True
        raise ImportAgain

    def key(self, name: Hashable) -> Hashable:
        """What tells this use of a name from all others, and is the same in each import."""
        self._seen[self._path, name] += 1
        return self._path, name, self._seen[self._path, name]

    def symbol(self, name: str) -> int:
        """A size that a step gives a value to, with a name like `name` that no other has."""
        if (key := self.key(name)) not in self._symbols:
            while {name, negative_part(name)} & self._names:
                name += "'"
            self._names |= {name, negative_part(name)}
            (self._symbols[key],) = sizes.symbols_of(new_dimension(name))
        return self._defined(self._symbols[key])

    def negative_part(self, size: int) -> int:
        """The size that a `Read` gives besides this symbol."""
        if size not in self._symbols:
            (self._symbols[size],) = sizes.symbols_of(new_dimension(negative_part(str(size))))
        return self._defined(self._symbols[size])

    def _defined(self, symbol: Symbol) -> int:
        solved = self._facts[self._path].solved
        if symbol in solved and not self.knows(solved[symbol]):  # It follows from a size of an earlier import.
            del solved[symbol]
        self.dimensions.append(symbol)
        return sizes.of_atom(symbol)

    def knows(self, *given: int) -> bool:
        """Whether sizes have a value at this point of a run."""
        return all(each in self.dimensions for each in sizes.symbols_of(*given))

    @contextlib.contextmanager
    def inside(self, key: Hashable) -> Iterator[None]:
        """A graph that a run may not come to. What is learned there, and the sizes that it computes, stay there."""
        outer, count = self._path, len(self.dimensions)
        self._path = (*outer, key)
        try:
            yield
        finally:
            self._path = outer
            del self.dimensions[count:]

    @property
    def narrowed(self) -> bool:
        """Whether sizes from outside the current graph may have a plainer form in it."""
        return any(self._facts[self._path[: depth + 1]].solved for depth in range(len(self._path)))

    @property
    def needs(self) -> tuple[Need, ...]:
        """Those of the current graph. The inputs' shapes speak for the dimensions that they have lost."""

        def known(size: int | None) -> int | None:
            return None if size is None else self.solved(size)

        facts, needs = self._facts[self._path], []
        for each in facts.solved:
            outer, value = self._solved(sizes.of_atom(each), len(self._path)), self.solved(sizes.of_atom(each))
            needs += [Need(outer, value, value, facts.reasons[each])] * self.knows(outer)
        needs += [Need(self.solved(n.size), known(n.low), known(n.high), n.message) for n in dict.fromkeys(facts.needs)]
        return tuple(need for need in needs if not need.certain)

    def solved(self, size: int) -> int:
        """Without the dimensions that follow from others."""
        return self._solved(size, len(self._path) + 1)

    def _solved(self, size: int, graphs: int) -> int:
        """By what holds in the outermost so many graphs."""
        if not graphs or not sizes.is_open(size):
            return size
        size, own = self._solved(size, graphs - 1), self._facts[self._path[: graphs - 1]].solved
        if not any(each in own for each in sizes.symbols_of(size)):
            return size
        return sizes.rebuilt(size, lambda each: self._solved(own.get(each, sizes.of_atom(each)), graphs - 1))

    def settled(self, size: int) -> int:
        """For an operator that works out its result's size: the one that it must be equal to, if that is known."""
        for depth in range(len(self._path), -1, -1):
            if (same := self._facts[self._path[:depth]].same.get(size)) is not None and self.knows(same):
                return same
        return size

    def require(self, need: Need) -> None:
        """Require something of each run."""
        if not need.certain:
            self._facts[self._path].needs.append(need)

    def at_least(self, size: int, low: int, message: str) -> None:
        """As `require`, with an error if no run could meet it."""
        if sizes.below(size, low):
            raise Error(message)
        self.require(Need(size, low, None, message))

    def equal(self, given: Sequence[int], message: str) -> int:
        """Require sizes to be equal. Returns the plainest."""
        plainest, *others = sorted(dict.fromkeys(given), key=lambda x: (sizes.is_open(x), self._age(x), len(str(x))))
        facts = self._facts[self._path]
        for other in others:
            if sizes.below(other, plainest) or sizes.below(plainest, other):
                raise Error(f"{message}, and {other} is never {plainest}")
            self.require(Need(other, plainest, plainest, message))
            facts.same[self.solved(other)] = self.solved(plainest)
            self._solve(self.solved(other - plainest), message)
        return plainest

    def _age(self, size: int) -> int:
        """How late in a run a size gets its value: 0 for one that follows from the inputs."""
        computed = self.dimensions[len(self.inputs) :]
        return max((computed.index(each) + 1 for each in sizes.symbols_of(size) if each in computed), default=0)

    def _solve(self, zero: int, message: str) -> None:
        """Do away with a dimension that is a sum of others, none of them later than it."""
        if not isinstance(zero, sizes.Size):
            return
        facts, zero = self._facts[self._path], zero // math.gcd(*(count for _, count in zero.terms))
        for each in (each for each in reversed(self.dimensions) if each in sizes.symbols_of(zero)):
            own = sizes.of_atom(each)
            for value in (own - zero, own + zero):
                if each in sizes.symbols_of(value) or sizes.bounds(value)[0] < 0 or self._age(value) > self._age(own):
                    continue
                facts.solved[each], facts.reasons[each], self._learned = value, message, True
                facts.solved = {symbol: self.solved(size) for symbol, size in facts.solved.items()}
                facts.same = {self.solved(size): self.solved(same) for size, same in facts.same.items()}
                return
