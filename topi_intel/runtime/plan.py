"""A compiled model as plain data: sources, launches, buffers and weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from ..dtypes import teach_numpy
from ..shapes.sizes import Need

VIEW_ALIGNMENT = 128
"""A view's offset is a multiple of this many bytes, the alignment that Intel's devices ask of a sub-buffer."""


@dataclass(frozen=True)
class View:
    """A run of bytes in one of the plan's buffers."""

    buffer: int
    offset: int
    size: int


@dataclass(frozen=True)
class IndexRange:
    """What an input of indices may hold, `low` and above, below `high`; and the error to raise for anything else."""

    low: int
    high: int
    message: str


@dataclass(frozen=True)
class Count:
    """An int32 that says how far along an axis a run has filled an output."""

    axis: int
    view: View


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """The type that the caller sees."""
    stored: str
    """The type on the device; the runtime converts where the two differ."""
    view: View
    ranges: tuple[IndexRange, ...] = ()
    """For an input that kernels index with. The host tests a host array, which takes no launch."""
    count: Count | None = None
    """Only in files of version 2, for an output whose size depends on the data. `shape` is then its largest."""

    def __post_init__(self) -> None:
        teach_numpy(self.dtype, self.stored)

    @property
    def nbytes(self) -> int:
        """Of its elements on the device."""
        return math.prod(self.shape) * np.dtype(self.stored).itemsize


@dataclass(frozen=True)
class State:
    """An input that the output replaces after each call. A cache's shapes have the growing axis first."""

    input: Port
    output: Port

    @property
    def in_place(self) -> bool:
        """Whether kernels write only the output's new rows, into the input's buffer."""
        return self.input.view.buffer == self.output.view.buffer and not self.output.view.offset


@dataclass(frozen=True)
class Check:
    """An int32 that kernels leave non-zero when an input is invalid, and the error to raise then."""

    view: View
    message: str
    causes: tuple[str, ...] = ()
    """For a checked kernel, the fault that each value from 1 stands for."""

    def describe(self, value: int) -> str:
        """The error for the value that a run has left."""
        return f"{self.message}: {self.causes[value - 1]}" if 0 < value <= len(self.causes) else self.message


@dataclass(frozen=True)
class Kernel:
    """One launch."""

    name: str
    """The kernel function's name in `source`. Launches with equal sources have equal names."""
    source: str = field(repr=False)
    """Complete OpenCL for this one kernel; it needs no build option."""
    flops: int
    """Operations of the direct algorithm, a multiply-add counting as two."""
    origin: str
    """`tuned`, `hand-written` or `generic`."""
    args: tuple[View, ...] = field(repr=False)
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    workload: Mapping[str, Any] | None = None
    """The operator that the launch belongs to, as in a tuning log; None for a generic kernel."""
    config: Mapping[str, Any] | None = None
    """Its template and knobs, as in a tuning log."""
    sizes: tuple[int, ...] = field(default=(), repr=False)
    """The int32 arguments that follow `args`."""


class Block(msgspec.Struct, frozen=True, tag=True):
    """Launch the plan's kernels from `start` up to `stop`. One whose range is empty at a call's sizes is left out."""

    start: int
    stop: int
    buffers: tuple[tuple[int, int], ...] = ()
    """The buffers of open size that they write, each with the bytes that it must have."""
    needs: tuple[Need, ...] = ()


class Read(msgspec.Struct, frozen=True, tag=True):
    """Wait for some whole numbers or flags, and take them as open sizes. `steps.values_read` says how."""

    view: View
    dtype: str
    names: tuple[str, ...]


class Assign(msgspec.Struct, frozen=True, tag=True):
    """Give open sizes the values of formulas, all at once."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]


class Draw(msgspec.Struct, frozen=True, tag=True):
    """Give open sizes the next numbers of a random generator, for kernels to take as seeds."""

    names: tuple[str, ...]
    seed: int | None


class Copy(msgspec.Struct, frozen=True, tag=True):
    """Copy bytes. The target's buffer grows if it must, and keeps what lies before the target."""

    source: View
    target: View


class Branch(msgspec.Struct, frozen=True, tag=True):
    """Take `then` unless the size `condition` is zero."""

    condition: int
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


class Loop(msgspec.Struct, frozen=True, tag=True):
    """Repeat until the size `condition` is zero."""

    condition: int
    body: tuple[Step, ...]


Step = Block | Read | Assign | Draw | Copy | Branch | Loop


@dataclass(frozen=True)
class Plan:
    """All that is needed to run a model.

    Any number in it may be a `Size`: a formula of the inputs' open dimensions, and of the sizes that its steps give.
    """

    target: str
    extensions: tuple[str, ...]
    """OpenCL extensions that the sources use."""
    buffers: tuple[int, ...]
    """Sizes in bytes. An input, an output or a constant shares its buffer with no other value."""
    constants: Mapping[int, np.ndarray] = field(repr=False)
    """Contents of the read-only buffers, by index."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    """An output's view may be that of an input, a constant or another output, and may be empty."""
    kernels: tuple[Kernel, ...]
    checks: tuple[Check, ...] = ()
    needs: tuple[Need, ...] = ()
    """What the inputs' open dimensions must meet."""
    steps: tuple[Step, ...] = ()
    """Without any, all kernels run in order."""
    fallbacks: tuple[Plan, ...] = field(default=(), repr=False)
    """The same model for rare sizes that this plan refuses, such as a 1 that broadcasts. The first that fits runs."""
    state: tuple[State, ...] = ()
    """Its ports are not among `inputs` and `outputs`."""

    @property
    def all_inputs(self) -> tuple[Port, ...]:
        """The caller's and the state's, which together give the open dimensions."""
        return (*self.inputs, *(each.input for each in self.state))

    zeroed: tuple[int, ...] = ()
    """Buffers that start as zeros, and whose kernels store only inside a padding that stays so."""
