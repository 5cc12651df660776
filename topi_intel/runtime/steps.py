"""Follows a plan's steps. What needs no device is done here: formulas, branches, loops and seeds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .plan import Assign, Block, Branch, Copy, Draw, Loop, Plan, Read, Step
from .sizing import Values, needs_checker, sizer

T = TypeVar("T")
LARGEST_READ = 2**31 - 2**16
"""A number that is read stops here, to fit a kernel's argument. No tensor is larger, so a slice means the same."""
SEED_LIMIT = 2**30


def negative_part(name: str) -> str:
    """The name under which a `Read` gives how far a number is below zero."""
    return f"-{name}"


def values_read(step: Read, numbers: np.ndarray) -> dict[str, int]:
    """The sizes that a `Read` gives for what its view holds."""
    values = {}
    for name, number in zip(step.names, map(int, numbers.ravel().tolist()), strict=True):
        values[name], values[negative_part(name)] = (min(max(part, 0), LARGEST_READ) for part in (number, -number))
    return values


def steps_of(plan: Plan) -> tuple[Step, ...]:
    """A plan without steps is one block, whose buffers are all made at the start of a call."""
    return plan.steps or (Block(0, len(plan.kernels)),)


def every_step(steps: Sequence[Any]) -> Iterator[Any]:
    """Those in branches and loops too."""
    for step in steps:
        yield step
        if isinstance(step, Branch | Loop):
            yield from every_step(step.body if isinstance(step, Loop) else (*step.then, *step.otherwise))


def computed_names(steps: Sequence[Any]) -> list[str]:
    """The open sizes that steps give values to."""
    names = [name for step in every_step(steps) for name in getattr(step, "names", ())]
    return names + [negative_part(name) for step in every_step(steps) if isinstance(step, Read) for name in step.names]


class Walker:
    """Walks one plan's steps, call after call. It keeps their compiled formulas, and their random generators."""

    def __init__(self) -> None:
        self._compiled: dict[int, Callable[[Values], Any]] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def walk(self, steps: Sequence[Any], values: dict[str, int]) -> Iterator[Any]:
        """The blocks, reads and copies that a call comes to. The caller adds what a read gives to `values`.

        A block's needs have been met, and the views of a copy are sized.
        """
        for step in steps:
            if isinstance(step, Assign):
                values.update(zip(step.names, self._once(step, sizer, step.sizes)(values), strict=True))
            elif isinstance(step, Branch):
                taken = self._once(step, sizer, step.condition)(values)
                yield from self.walk(step.then if taken else step.otherwise, values)
            elif isinstance(step, Loop):
                while self._once(step, sizer, step.condition)(values):
                    yield from self.walk(step.body, values)
            elif isinstance(step, Draw):
                if id(step) not in self._generators:
                    self._generators[id(step)] = np.random.default_rng(step.seed)
                drawn = self._generators[id(step)].integers(SEED_LIMIT, size=len(step.names))
                values.update(zip(step.names, drawn.tolist(), strict=True))
            elif isinstance(step, Copy):
                yield Copy(*self._once(step, sizer, (step.source, step.target))(values))
            else:
                if not isinstance(step, Read):
                    self._once(step, needs_checker, step.needs)(values)
                yield step

    def _once(self, step: Any, build: Callable[[T], Callable[[Values], Any]], part: T) -> Callable[[Values], Any]:
        if id(step) not in self._compiled:
            self._compiled[id(step)] = build(part)
        return self._compiled[id(step)]


def start_checker(plan: Plan) -> Callable[[Values], None]:
    """What tests a call's sizes before any memory is spent on it: by the plan's needs, and by its first block's."""
    check, walker = needs_checker(plan.needs), Walker()

    def check_start(values: Values) -> None:
        check(values)
        next(walker.walk(plan.steps, dict(values)), None)

    return check_start
