"""The launches of one call, worked out with no device."""

from __future__ import annotations

import collections
import contextlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import Error
from .plan import Assign, Block, Kernel, Loop, Plan, Read
from .sizing import EXAMPLE_LENGTH, SizeError, check_needs, dimensions, example_values, sizer
from .state import growing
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
    values = _values(dimensions(plan.all_inputs), sizes)
    check_needs(plan.needs, values)
    looped = [each for step in every_step(plan.steps) if isinstance(step, Loop) for each in every_step(step.body)]
    kernels: list[Kernel] = []
    for step in Walker().walk(steps_of(plan), values):
        if isinstance(step, Block):
            kernels += sizer(plan.kernels[step.start : step.stop])(values)
        elif isinstance(step, Read):
            if step in looped:
                raise Error("the model has a loop that depends on the data, so only a run can tell its launches")
            values |= values_read(step, np.array([*_values(step.names, sizes).values()]))
    return _with_arguments(plan, kernels)


def example_launches(plan: Plan) -> tuple[Launch, ...]:
    """The launches at usual sizes. Where the data decide, those of every branch, and of one turn of each loop."""
    values = example_values(port.shape for port in plan.inputs) | dict.fromkeys(growing(plan.state), 0)
    if not any(isinstance(step, Read) for step in every_step(plan.steps)):
        return launches_of(plan, values)
    known = collections.defaultdict(int, values)
    for step in every_step(plan.steps):
        if isinstance(step, Read):
            known |= dict.fromkeys(step.names, 1 if step.dtype == "bool" else EXAMPLE_LENGTH)
        elif isinstance(step, Assign):
            known |= dict(zip(step.names, sizer(step.sizes)(known), strict=True))
    return _with_arguments(plan, [each for each in sizer(plan.kernels)(known) if min(each.global_size, default=1) > 0])


def _with_arguments(plan: Plan, kernels: Sequence[Kernel]) -> tuple[Launch, ...]:
    kinds = {port.view.buffer: "output" for port in plan.outputs}
    kinds |= {port.view.buffer: "input" for port in plan.inputs} | dict.fromkeys(plan.constants, "weight")
    kinds |= {port.view.buffer: "state" for each in plan.state for port in (each.input, each.output)}

    def launch(kernel: Kernel) -> Launch:
        buffers = (BufferArgument(view.size, kinds.get(view.buffer, "temporary")) for view in kernel.args)
        return Launch(**vars(kernel), arguments=(*buffers, *kernel.sizes))

    return tuple(launch(kernel) for kernel in kernels if all(kernel.global_size))
