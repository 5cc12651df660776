"""The launches of one call, worked out with no device."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import Error
from .plan import Kernel, Plan
from .sizing import check_needs, dimensions, sizer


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


def _values(plan: Plan, given: Mapping[str, int]) -> dict[str, int]:
    """The size of each open dimension. Other names are ignored: the compiler may have derived them from these."""
    names = dimensions(plan.inputs)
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
    values = _values(plan, sizes)
    check_needs(plan.needs, values)
    kinds = {port.view.buffer: "output" for port in plan.outputs}
    kinds |= {port.view.buffer: "input" for port in plan.inputs} | dict.fromkeys(plan.constants, "weight")

    def launch(kernel: Kernel) -> Launch:
        buffers = (BufferArgument(view.size, kinds.get(view.buffer, "temporary")) for view in kernel.args)
        return Launch(**vars(kernel), arguments=(*buffers, *kernel.sizes))

    return tuple(launch(kernel) for kernel in sizer(plan.kernels)(values) if all(kernel.global_size))
