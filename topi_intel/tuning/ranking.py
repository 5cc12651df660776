"""Configs in the order of the time that `inspect` estimates for them on a GPU."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from ..analysis import ocloc
from ..analysis.estimate import estimate, why_no_estimate
from ..errors import Error
from ..kernels.base import Config
from ..runtime.launches import Launch, launches_of
from ..support.processes import Failure
from ..target import Family, gpu_of
from ..workloads import Workload
from . import building
from .running import computes


def by_estimate(workload: Workload, configs: Sequence[Config], family: Family) -> list[Config]:
    """The quickest first, and those that spill or do not compile last. With no estimate, they stay as they are."""
    times = estimated_times(workload, configs, family)
    return sorted(configs, key=lambda config: times.get(config, math.inf))


def estimated_times(workload: Workload, configs: Sequence[Config], family: Family) -> dict[Config, float]:
    """In microseconds, for the configs that compile without a spill."""
    gpu = gpu_of(family)
    if gpu is None or why_no_estimate(gpu):
        return {}
    launches: dict[Config, list[Launch]] = {}
    times: dict[Config, float] = {}
    with contextlib.suppress(Error):  # Tuning needs no ocloc.
        compiler = ocloc.find(gpu.chip)
        for config in configs:
            with contextlib.suppress(Failure):
                plan = building.lower(workload, config, family)
                launches[config] = [each for each in launches_of(plan, {}) if computes(workload, each)]
        binaries = ocloc.binaries((each.source for own in launches.values() for each in own), compiler)
        for config, own in launches.items():
            if not any(binaries[each.source].spilled for each in own):
                times[config] = estimate(own, gpu, cached=("input", "output", "temporary")).microseconds
    return times
