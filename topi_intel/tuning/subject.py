"""What is being tuned: a network or one operator, as plans for any choice of configs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import api, frontend
from ..choices import Chooser
from ..errors import Error
from ..kernels import lookup
from ..kernels.base import Config
from ..runtime import Plan
from ..runtime.sizing import check_needs, example_values
from ..shapes.sizes import at
from ..support.text import printable
from ..target import Family
from ..workloads import FLOATS, Workload
from .running import inputs_of

_NETWORK_TOLERANCES = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 1e-1}
"""Two right plans may differ by this share of the largest output. Each kernel has passed a stricter test alone."""


@dataclass(frozen=True)
class Layer:
    """A workload's launches in one plan."""

    configs: tuple[Config, ...]
    """More than one where some of its uses cannot take a template."""
    launches: tuple[int, ...]
    count: int
    """How often the plan uses the workload."""

    def seconds(self, table: np.ndarray) -> np.ndarray:
        """For each round of a contest, the mean time of one use."""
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
            return api.workload_plan(self._source, chooser, weights=inputs_of(self._source))
        return api.build_plan(self._source, chooser, precision=self._precision)

    def layers(self, plan: Plan) -> dict[Workload, Layer]:
        """The workloads to tune in one of its plans. The copies around a single operator are not among them."""
        found: dict[Workload, dict[int, Config]] = {}
        for index, kernel in enumerate(plan.kernels):
            if kernel.workload and kernel.config:
                workload = Workload.from_json(kernel.workload)
                # Sizes that depend on the data are open even here, and only a fixed workload can be timed.
                if (self.is_network and not workload.symbols) or workload == self._source:
                    found.setdefault(workload, {})[index] = lookup.config_from_json(kernel.config)
        return {workload: _layer(configs) for workload, configs in found.items()}


def _layer(configs: dict[int, Config]) -> Layer:
    count = sum(1 / max(len(lookup.template_of(config).stages(config)), 1) for config in configs.values())
    return Layer(tuple(dict.fromkeys(configs.values())), tuple(configs), max(round(count), 1))
