"""What every schedule template and config provides."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tvm import s_tir

from ..errors import Error
from ..target import Family
from ..workloads import Workload
from .listed import combinations, listed
from .operand import BLOCK, Expr, Layout, Operand, Shape, Weights, ceil_div
from .output import Finish


@dataclass(frozen=True)
class Config:
    """A template's knobs. Each is a whole number, or one of the words in its field's `choices`."""

    template: ClassVar[str]

    def __post_init__(self) -> None:
        for knob in dataclasses.fields(self):
            value, choices = getattr(self, knob.name), knob.metadata.get("choices")
            least = knob.metadata.get("least", 1)
            if type(value) is not type(knob.default) or (choices and value not in choices):
                wanted = (
                    f"one of {', '.join(map(str, choices))}" if choices else f"of type {type(knob.default).__name__}"
                )
                raise Error(f"{self.template}: {knob.name} must be {wanted}, not {value!r}")
            if type(value) is int and value < least:
                raise Error(f"{self.template}: {knob.name} must be at least {least}, not {value}")

    def to_json(self) -> dict[str, Any]:
        """The form that tuning logs and saved models hold."""
        return {"template": self.template, **vars(self)}


@dataclass(frozen=True)
class ThreadCost:
    """What one thread of a GPU's launch does, for the same bounds as `topi-intel inspect` gives."""

    work_group: int
    """Threads in its work-group."""
    clocks: float
    """From start to end, with the core to itself."""
    busy: float
    """Clocks in which it keeps other threads from its vector engine or its XMX unit."""
    loaded: float
    """Bytes that it reads and writes."""
    from_l2: float
    """Those of them that no other thread of its work-group has brought to L1."""
    before: float = 0
    """Microseconds that launches ahead of this one take."""


@dataclass(frozen=True)
class Effort:
    """What a config makes the device do, from which the hand-written choice estimates its time."""

    flops: float
    """Executed, with whatever tiles overhang."""
    threads: int
    """Sub-groups in the main launch."""
    traffic: float = 0
    """Bytes from memory that another config of the workload might not need."""
    registers: float = 0
    """32-bit values that a lane holds in the main loop."""
    refetched: float = 0
    """Bytes that are read again after they have left a CPU core's own cache."""
    thread: ThreadCost | None = None
    """Where it is given, a GPU's time is estimated from this, and not from `flops`."""


W = TypeVar("W", bound=Workload)
C = TypeVar("C", bound=Config)


@functools.cache
def _listed_configs(kind: Any, table: str, dtype: str) -> list[tuple[Any, float]]:
    return [(kind(**knobs), rate) for knobs, rate in listed(table, kind.template, dtype)]


class Template(Generic[W, C]):
    """One way to compute and schedule an operator."""

    config: type[C]
    operators: ClassVar[tuple[type[Workload], ...]]
    requires: ClassVar[frozenset[str]] = frozenset()
    """The features that a family must have."""
    lanes: ClassVar[tuple[int, ...]] = (BLOCK,)
    """The sub-group sizes that it can be scheduled for. A family must have one of them."""
    packed: ClassVar[bool] = False
    """Whether the first input and the first result are NCHW16c."""
    needs_constant_weights: ClassVar[bool] = False
    """Whether packing its weights on every run would cost more than the template saves."""
    takes_open_sizes: ClassVar[bool] = False
    """Whether its workloads may hold a `Size`. Only `effort` is then asked about a workload of fixed sizes."""
    takes_gates: ClassVar[bool] = False
    """Whether its dense layers may be `gated`."""

    @property
    def name(self) -> str:
        return self.config.template

    def stages(self, config: C) -> tuple[str, ...]:
        """Names of the launches, where there are several; the one called `product` does the arithmetic."""
        return ()

    def declines(self, workload: W) -> str | None:
        """Why no config of this template can run the workload."""
        return None

    def declines_family(self, family: Family) -> str | None:
        """Why no config of this template can run on the family."""
        if missing := self.requires - family.features:
            return f"{family.name} has no {', '.join(sorted(missing))}"
        if not set(self.lanes) & set(family.lanes):
            return f"{family.name} has no sub-groups of {' or '.join(map(str, self.lanes))} lanes"
        return None

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        """The values that the search tries for each knob."""
        return {}

    def defaults(self, family: Family) -> Mapping[C, float]:
        """Configs to choose from where `schedules/` lists none, each with its speed as a share of the peak."""
        return {self.config(): 0.01}

    def fit(self, workload: W, config: C) -> C:
        """The config cut down to the workload, such that configs with the same code become equal."""
        return config

    def misfit(self, workload: W, config: C, family: Family) -> str | None:
        """Why a fitted config cannot run on the family, or cannot fit its registers."""
        return None

    def promising(self, workload: W, config: C, family: Family) -> bool:
        """Whether a legal config belongs in the search space."""
        return True

    def effort(self, workload: W, config: C) -> Effort:
        """What the config costs."""
        return Effort(max(workload.flops, 1), threads=ceil_div(math.prod(workload.output), BLOCK))

    def occupies(self, config: C, family: Family) -> int:
        """How many of the family's threads have no room while one of its sub-groups runs."""
        return 1

    def entries(self, workload: W, family: Family) -> Sequence[tuple[C, float]]:
        """The configs that an untuned choice is made from, with their rates: the table's, or else `defaults`."""
        kind: Any = self.config
        return _listed_configs(kind, family.table, workload.dtype) or list(self.defaults(family).items())

    def space(self, workload: W, family: Family) -> list[C]:
        """The configs to search: the promising ones of the knobs' grid, and all `entries`.

        A value that an entry gives a knob joins the grid, so the search can vary whatever the table chooses.
        """
        entries = [config for config, _ in self.entries(workload, family)]
        knobs = {name: [value] for name, value in vars(self.config()).items()} | dict(self.knobs(family))
        knobs = {name: [*dict.fromkeys([*own, *(getattr(c, name) for c in entries)])] for name, own in knobs.items()}
        grid = dict.fromkeys(self.fit(workload, self.config(**values)) for values in combinations(knobs))
        kept = dict.fromkeys(self.fit(workload, config) for config in entries)
        legal = (config for config in grid | kept if self.misfit(workload, config, family) is None)
        return [config for config in legal if config in kept or self.promising(workload, config, family)]

    def reads_packed(self, workload: W) -> bool:
        """Whether the data should arrive as NCHW16c. Either layout gives the right result."""
        return self.packed

    def reads_stored(self, config: C) -> bool:
        """Whether the main loop is fast only on data as it lies in memory. A view of it is then stored first."""
        return False

    def input_layout(self, workload: W, config: C) -> Layout | None:
        """The layout that its first launch copies the data to, if the data's producer could store that instead."""
        return None

    def writes_packed(self, workload: W) -> bool:
        """Whether the first result is NCHW16c."""
        return self.packed

    def pack(self, workload: W, config: C, slot: str, weight: Weights) -> Weights:
        """The values of a slot whose role is `weight`, in the layout that `define` reads."""
        return weight

    def layout(self, config: C) -> Hashable:
        """What `pack` takes from a config. Configs that agree in it can share one copy of the weights."""
        return config

    def unpacked(self, workload: W, config: C, slot: str, packed: Operand) -> Operand | None:
        """The inverse of `pack`, if there is a cheap one. Other readers of the weights then need no second copy."""
        return None

    def define(self, workload: W, config: C, inputs: Sequence[Operand], finish: Finish) -> Any:
        """The TE definition: a tensor, or a list with one for each result.

        The first may merge neighbouring axes of the output, or follow `stored_at`.
        """
        raise NotImplementedError

    def stored_at(self, workload: W, config: C, index: Sequence[Expr]) -> Sequence[Expr] | None:
        """Where an element goes, if the definition's result has axes of its own. One past the end is dropped."""
        return None

    def stores_once(self, config: C) -> bool:
        """Whether each element is stored once, by the work-item that ran its epilogue; so it may replace a residual."""
        return False

    def stored_shape(self, workload: W, config: C) -> Shape | None:
        """The shape that `stored_at` counts in, if it is not the result's own."""
        return None

    def schedule(self, sch: s_tir.Schedule, workload: W, config: C, family: Family) -> None:
        """Schedule the function made from `define`."""
        raise NotImplementedError
