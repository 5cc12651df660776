"""A compiled model as plain data: sources, launches, buffers and weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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
    """For an output whose size depends on the data. `shape` is then the largest that it can have."""

    @property
    def nbytes(self) -> int:
        """Of its elements on the device."""
        return math.prod(self.shape) * np.dtype(self.stored).itemsize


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


@dataclass(frozen=True)
class Plan:
    """All that is needed to run a model. Kernels run in order; buffers are reused between them.

    Where inputs have open dimensions, any number in it may be a `Size`, and `sizing` works those out for a call.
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
