"""The launches of one call, worked out with no device."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import Error
from .plan import Block, Kernel, Loop, Plan, Read
from .sizing import SizeError, check_needs, dimensions, sizer
from .steps import Walker, every_step, steps_of, values_read


@dataclass(frozen=True)
class BufferArgument:
    """A buffer that a kernel is given."""

    nbytes: int
    kind: str
    """`weight`, `state`, `input`, `output` or `temporary`."""


@dataclass(frozen=True)
class Launch(Kernel):
    """A kernel with numbers for all its sizes."""

    arguments: tuple[BufferArgument | int, ...] = field(default=(), repr=False)
    """In the order of the kernel function's parameters."""


def _values(names: Sequence[str], given: Mapping[str, int]) -> dict[str, int]:
    """The size of each open dimension. Other names are ignored: the compiler may have derived them from these."""
    if missing := [name for name in names if name not in given]:
        example = dict.fromkeys(names, 1)
        raise Error(f"no size is given for {', '.join(map(repr, missing))}; give each open dimension, as in {example}")
    for name in names:
        if not isinstance(given[name], numbers.Integral) or given[name] < 0:
            raise Error(f"the size of {name!r} must be a whole number, 0 or more, not {given[name]!r}")
    return {name: int(given[name]) for name in names}


def launches_of(plan: Plan, sizes: Mapping[str, int]) -> tuple[Launch, ...]:
    """What a call with these sizes of the open dimensions would run, in order."""
    if not isinstance(sizes, Mapping):
        raise Error(f"sizes must map the names of open dimensions to numbers, not be a {type(sizes).__name__}")
    try:
        return _launches(plan, sizes)
    except SizeError:
        for fallback in plan.fallbacks:
            with contextlib.suppress(Error):
                return _launches(fallback, sizes)
        raise


def _launches(plan: Plan, sizes: Mapping[str, int]) -> tuple[Launch, ...]:
    values = _values(dimensions(plan.inputs), sizes)
    check_needs(plan.needs, values)
    kinds = {port.view.buffer: "output" for port in plan.outputs}
    kinds |= {port.view.buffer: "input" for port in plan.inputs} | dict.fromkeys(plan.constants, "weight")

    def launch(kernel: Kernel) -> Launch:
        buffers = (BufferArgument(view.size, kinds.get(view.buffer, "temporary")) for view in kernel.args)
        return Launch(**vars(kernel), arguments=(*buffers, *kernel.sizes))

    looped = [each for step in every_step(plan.steps) if isinstance(step, Loop) for each in every_step(step.body)]
    kernels: list[Kernel] = []
    for step in Walker().walk(steps_of(plan), values):
        if isinstance(step, Block):
            kernels += sizer(plan.kernels[step.start : step.stop])(values)
        elif isinstance(step, Read):
            if step in looped:
                raise Error("the model has a loop that depends on the data, so only a run can tell its launches")
            values |= values_read(step, np.array([*_values(step.names, sizes).values()]))
    return tuple(launch(kernel) for kernel in kernels if all(kernel.global_size))
