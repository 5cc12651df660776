"""What an import learns about open dimensions: the conditions on them, and which are the same."""

from collections.abc import Sequence

from ...errors import Error
from ...shapes import sizes
from ...shapes.sizes import Need, Symbol


class Openness:
    """Where two sizes must be equal, a first import reshapes one to the other. A second one has them equal at once."""

    def __init__(self) -> None:
        self.dimensions: list[Symbol] = []
        """In the order of the inputs."""
        self._needs: list[Need] = []
        self._solved: dict[Symbol, int] = {}
        self._same: dict[int, int] = {}
        self._imports = self._used = 0

    def wants_import(self) -> bool:
        """Whether to import, or to do so again. The last import is one that finds no dimension to do away with."""
        wanted = self._imports == 0 or (self._imports == 1 and bool(self._same)) or self._used < len(self._solved)
        self._imports, self._used = self._imports + 1, len(self._solved)
        return wanted

    @property
    def needs(self) -> tuple[Need, ...]:
        def known(size: int | None) -> int | None:
            return None if size is None else self.solved(size)

        return tuple(Need(self.solved(n.size), known(n.low), known(n.high), n.message) for n in self._needs)

    def solved(self, size: int) -> int:
        """Without the dimensions that follow from others."""
        return sizes.rebuilt(size, lambda each: self._solved.get(each, sizes.of_atom(each)))

    def settled(self, size: int) -> int:
        """For an operator that works out its result's size: the one that it must be equal to, if that is known."""
        return self._same.get(size, size)

    def at_least(self, size: int, low: int, message: str) -> None:
        """Require something of each run."""
        if sizes.below(size, low):
            raise Error(message)
        if not (need := Need(size, low, None, message)).certain:
            self._needs.append(need)

    def equal(self, given: Sequence[int], message: str) -> int:
        """Require sizes to be equal. Returns the plainest."""
        plainest, *others = sorted(dict.fromkeys(given), key=lambda size: (sizes.is_open(size), len(str(size))))
        for other in others:
            if sizes.below(other, plainest) or sizes.below(plainest, other):
                raise Error(f"{message}, and {other} is never {plainest}")
            self._needs.append(Need(other, plainest, plainest, message))
            self._same[self.solved(other)] = self.solved(plainest)
            self._solve(self.solved(other - plainest))
        return plainest

    def _solve(self, zero: int) -> None:
        """Do away with a dimension that is a sum of others."""
        for each in reversed(self.dimensions):
            for value in (sizes.of_atom(each) - zero, sizes.of_atom(each) + zero):
                if zero and each not in sizes.symbols_of(value) and sizes.bounds(value)[0] >= 0:
                    self._solved[each] = value
                    self._solved = {own: self.solved(size) for own, size in self._solved.items()}
                    self._same = {self.solved(own): self.solved(size) for own, size in self._same.items()}
                    return
