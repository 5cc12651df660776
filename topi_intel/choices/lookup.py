"""Which config a workload gets: a given one, else a tuned one, else a predicted one, else a hand-written one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ..kernels import lookup
from ..kernels.base import Config
from ..kernels.composite import PartsConfig
from ..kernels.function import Choice
from ..target import Family
from ..workloads import Composite, Workload
from .tables import cheapest_cut, entries, gate_pays, hand_written
from .tuned import Tuned


@dataclass(frozen=True)
class Chooser:
    """Chooses configs for one family."""

    family: Family
    tuned: Callable[[Workload], Iterable[Config]] = lambda _: ()
    """Measured configs of a workload, best first."""
    given: Mapping[Workload, Config] = field(default_factory=dict)
    """Legal configs that go before all others."""
    packs_ahead: bool = False
    """Whether to choose as if all weights were constants, because packing them is no part of a run."""
    cuts: dict[Workload, list[Workload]] = field(default_factory=dict, compare=False, repr=False)
    """What `cut` has answered for composites."""
    _decided: dict[tuple[Workload, bool], Choice] = field(default_factory=dict, init=False, compare=False, repr=False)

    def choose(self, workload: Workload, constant_weights: bool = True) -> Choice:
        """The choice for a workload."""
        if workload in self.given:
            return Choice(workload, self.given[workload])
        constant_weights |= self.packs_ahead
        for config in self.tuned(workload):
            template = lookup.template_of(config)
            usable = constant_weights or not template.needs_constant_weights
            if usable and lookup.declines_config(workload, config, self.family) is None:
                return Choice(workload, template.fit(workload, config), "tuned")
        if (key := (workload, constant_weights)) not in self._decided:
            if isinstance(workload, Composite) and self._has_tuned_parts(workload):
                self._decided[key] = Choice(workload, PartsConfig(), "tuned")
            elif isinstance(self.tuned, Tuned) and (predicted := self.tuned.predicted(*key)):
                self._decided[key] = Choice(workload, predicted, "predicted")
            else:
                self._decided[key] = Choice(workload, hand_written(workload, self.family, constant_weights))
        return self._decided[key]

    def _has_tuned_parts(self, composite: Composite) -> bool:
        """Records that the user made of its parts hold until the tuner has compared them with the whole."""
        return isinstance(self.tuned, Tuned) and any(map(self.tuned.has_own, composite.parts()))

    def _is_logged(self, workload: Workload) -> bool:
        tuned = self.tuned
        return isinstance(tuned, Tuned) and any(map(tuned.has_own, [workload, *tuned.covered(workload)]))

    def keeps_apart(self, merged: Workload, layers: Iterable[Workload]) -> bool:
        """The user's records of layers that could share a launch hold until that has a record too."""
        return not self._is_logged(merged) and any(map(self._is_logged, layers))

    def joins_gate(self, gated: Workload, layer: Workload) -> bool:
        """Whether two of `layer` are to run as one."""
        if layer in self.given or self.keeps_apart(gated, [layer]):
            return False
        return self._is_logged(gated) or gate_pays(gated, layer, self.family)

    def can_fuse(self, composite: Composite) -> bool:
        """Whether one kernel could run it."""
        return any(entry.config != PartsConfig() for entry in entries(composite, self.family))

    def cut(self, workload: Workload) -> list[Workload]:
        """The workloads whose kernels compute one: itself, unless it is a composite that is better run in pieces."""
        if not isinstance(workload, Composite):
            return [workload]
        apart = self.choose(workload).config == PartsConfig()
        pieces = [each for half in cheapest_cut(workload, self.family)[1] for each in self.cut(half)] if apart else []
        self.cuts[workload] = pieces or [workload]
        return self.cuts[workload]

    def report(self, origins: Iterable[tuple[Workload, str]]) -> None:
        """Tell the user how much of a model the logs covered, from each kernel's workload and origin."""
        if isinstance(self.tuned, Tuned):
            pairs = {(workload, origin) for workload, origin in origins if workload not in self.given}
            tuned, predicted = ({w for w, origin in pairs if origin == each} for each in ("tuned", "predicted"))
            self.tuned.report({w for w, _ in pairs}, tuned, len(predicted))
