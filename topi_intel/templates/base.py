"""What every schedule template and config provides."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tvm import s_tir, te

from ..compute.layout import Finish
from ..compute.operand import Expr, Operand, Weights
from ..errors import Error
from ..target import Family
from ..workloads import Workload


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


W = TypeVar("W", bound=Workload)
C = TypeVar("C", bound=Config)


class Template(Generic[W, C]):
    """One way to compute and schedule an operator."""

    config: type[C]
    operators: ClassVar[tuple[type[Workload], ...]]

    @property
    def name(self) -> str:
        return self.config.template

    def stages(self, config: C) -> tuple[str, ...]:
        """Names of the launches, where there are several; the one called `product` does the arithmetic."""
        return ()

    def declines(self, workload: W) -> str | None:
        """Why no config of this template can run the workload."""
        return None

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        """The values that the search tries for each knob."""
        raise NotImplementedError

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
        raise NotImplementedError

    def space(self, workload: W, family: Family) -> list[C]:
        """The configs to search."""
        knobs = self.knobs(family)
        grid = (self.config(**dict(zip(knobs, values, strict=True))) for values in itertools.product(*knobs.values()))
        fitted = dict.fromkeys(self.fit(workload, config) for config in grid)
        return [c for c in fitted if self.misfit(workload, c, family) is None and self.promising(workload, c, family)]

    def reads_packed(self, workload: W) -> bool:
        """Whether the data should arrive as NCHW16c. Either layout gives the right result."""
        return True

    def writes_packed(self, workload: W) -> bool:
        """Whether the result is NCHW16c."""
        return True

    def packs_weights(self, workload: W) -> bool:
        """Whether the second input goes through `pack_weights`."""
        return "weight" in workload.inputs

    def pack_weights(self, workload: W, config: C, weight: Weights) -> Weights:
        """The weights in the layout that `define` reads."""
        raise NotImplementedError

    def define(self, workload: W, config: C, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        """The TE definition. Its result may merge neighbouring axes of the output, or follow `stored_at`."""
        raise NotImplementedError

    def stored_at(self, workload: W, config: C, index: Sequence[Expr]) -> Sequence[Expr] | None:
        """Where an element goes, if the definition's result has axes of its own. One past the end is dropped."""
        return None

    def schedule(self, sch: s_tir.Schedule, workload: W, config: C, family: Family) -> None:
        """Schedule the function made from `define`."""
        raise NotImplementedError
