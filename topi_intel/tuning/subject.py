"""What is being tuned: a network or one operator, as plans for any choice of configs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import api, frontend
from ..choices import Chooser
from ..errors import Error
from ..kernels import lookup
from ..kernels.base import Config
from ..kernels.composite import PartsConfig
from ..runtime import Plan
from ..runtime.sizing import check_needs, example_values
from ..shapes.sizes import at
from ..support.text import printable
from ..target import Family
from ..workloads import FLOATS, Workload
from .running import GAP_SECONDS, inputs_of

_NETWORK_TOLERANCES = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 1e-1}
"""Two right plans may differ by this share of the largest output. Each kernel has passed a stricter test alone."""


def in_pieces(seconds: Sequence[Any]) -> Any:
    """A composite's time, from those of the pieces that it runs in."""
    return sum(seconds) + GAP_SECONDS * (len(seconds) - 1)


@dataclass(frozen=True)
class Layer:
    """A workload's launches in one plan."""

    configs: tuple[Config, ...]
    """More than one where some of its uses cannot take a template."""
    launches: tuple[int, ...]
    count: int
    """How often the plan uses the workload."""
    pieces: Mapping[Workload, Layer] = field(default_factory=dict)
    """For a composite that runs in pieces, and so has no launches of its own."""

    def seconds(self, table: np.ndarray) -> np.ndarray:
        """For each round of a contest, the mean time of one use."""
        if self.pieces:
            return np.asarray(in_pieces([piece.seconds(table) for piece in self.pieces.values()]))
        return np.asarray(table[:, self.launches].sum(axis=1) / self.count)


def _at_example_sizes(source: Any, input_shapes: frontend.InputShapes | None, *settings: Any) -> frontend.Network:
    """Kernels are timed at fixed sizes. Their records then serve the open model too."""
    network = frontend.load(source, input_shapes, *settings)
    shapes = network.shapes
    if not (values := example_values(shapes)):
        return network
    logging.getLogger("topi_intel").info("Tuning at %s", printable(", ".join(f"{n} = {x}" for n, x in values.items())))
    check_needs([need.detached() for need in network.needs], values)
    named = zip(network.inputs, shapes, strict=True)
    return frontend.load(source, {each.name: [at(size, values) for size in shape] for each, shape in named}, *settings)


class Subject:
    """A source, read once."""

    def __init__(
        self,
        source: Any,
        input_shapes: Mapping[str, Sequence[int | None]] | None,
        precision: str,
        dimensions: Mapping[str, int] | None = None,
        params: Any = None,
    ) -> None:
        if precision not in FLOATS:
            raise Error(f"precision must be float32, float16 or bfloat16, not {precision!r}")
        self._precision = precision
        self._cuts: dict[tuple[str, ...], Mapping[Workload, list[Workload]]] = {}
        """By the names of a plan's kernels, how it runs its composites."""
        self._source: Workload | frontend.Network
        if not isinstance(source, Workload):
            self._source = dataclasses.replace(
                _at_example_sizes(source, input_shapes, dimensions, params), fallbacks=()
            )
        elif input_shapes is not None or dimensions is not None:
            raise Error("a workload holds its own shapes; leave out input_shapes and dimensions")
        else:
            self._source = source.at_precision(precision)

    @property
    def is_network(self) -> bool:
        return not isinstance(self._source, Workload)

    def tolerance(self, plan: Plan) -> float:
        """How far the outputs of two of its plans may differ, as a share of the largest."""
        if isinstance(self._source, Workload):
            return 2 * self._source.tolerance
        exact = all(workload.tolerance < _NETWORK_TOLERANCES["float32"] for workload in self.layers(plan))
        if any(workload.dtype == "bfloat16" for workload in self.layers(plan)) or any(
            port.stored == "bfloat16" for port in plan.outputs
        ):
            return _NETWORK_TOLERANCES["bfloat16"]
        return _NETWORK_TOLERANCES["float32" if exact and self._precision == "float32" else "float16"]

    def plan(self, family: Family, choices: Mapping[Workload, Config]) -> Plan:
        """The plan that a log with these choices would give."""
        chooser = Chooser(family, lambda workload: [choices[workload]] if workload in choices else [])
        if isinstance(self._source, Workload):
            plan = api.workload_plan(self._source, chooser, weights=inputs_of(self._source))
        else:
            plan = api.build_plan(self._source, chooser, precision=self._precision)
        self._cuts[_names(plan)] = chooser.cuts
        return plan

    def layers(self, plan: Plan) -> dict[Workload, Layer]:
        """The workloads to tune in one of its plans. The copies around a single operator are not among them."""
        found: dict[Workload, dict[int, Config]] = {}
        cuts, alone = self._cuts.get(_names(plan), {}), self._source if isinstance(self._source, Workload) else None
        for index, kernel in enumerate(plan.kernels):
            if kernel.workload and kernel.config:
                workload = Workload.from_json(kernel.workload)
                # Sizes that depend on the data are open even here, and only a fixed workload can be timed.
                if not workload.symbols and (alone is None or workload in cuts.get(alone, [alone])):
                    found.setdefault(workload, {})[index] = lookup.config_from_json(kernel.config)
        layers = {workload: _layer(configs) for workload, configs in found.items()}
        for composite, pieces in cuts.items():
            if composite not in layers and all(piece in layers for piece in pieces):
                own = {piece: layers[piece] for piece in pieces}
                layers[composite] = Layer((PartsConfig(),), (), min(each.count for each in own.values()), own)
        return layers


def _names(plan: Plan) -> tuple[str, ...]:
    return tuple(kernel.name for kernel in plan.kernels)


def _layer(configs: dict[int, Config]) -> Layer:
    count = sum(1 / max(len(lookup.template_of(config).stages(config)), 1) for config in configs.values())
    return Layer(tuple(dict.fromkeys(configs.values())), tuple(configs), max(round(count), 1))
