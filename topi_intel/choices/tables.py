"""The hand-written choices in schedules/, and the cost model that picks among them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from .. import registry
from ..dtypes import DTYPES
from ..errors import Error
from ..kernels import lookup
from ..kernels.base import Config, Effort, ThreadCost
from ..kernels.composite import FUSED_RATE, PartsConfig
from ..kernels.gemm.xmx_cost import LAUNCH_MICROSECONDS
from ..target import L1_BYTES, L2_BYTES, Family, Gpu, gpu_of
from ..workloads import Composite, Workload
from ..workloads.composites import composite_of

_UNHIDDEN = 0.1
"""The share of each bound that the longest one does not hide."""
_OFF_PEAK = 3
"""How much longer than its arithmetic and its traffic with L2 a small kernel takes on a GPU."""
_START_CLOCKS = 2000
"""What any thread of a GPU waits for its arguments, first operands and epilogue. `ThreadCost` counts it too."""


@dataclass(frozen=True)
class Entry:
    """One hand-written config."""

    config: Config
    rate: float
    """Its speed as a share of the device's peak, where its tiles fit and fill the device."""


def _flops_a_clock(gpu: Gpu, family: Family) -> float:
    return family.threads / gpu.engine_threads * 2 * min(family.lanes)


def _bounded(effort: Effort, thread: ThreadCost, gpu: Gpu, family: Family) -> float:
    """The longest of a launch's bounds, and a share of the others, since they never overlap in full."""
    cores = max(1, family.threads // (gpu.engines * gpu.engine_threads))
    on_core = math.ceil(effort.threads / thread.work_group / cores) * thread.work_group
    on_engine, resident = math.ceil(on_core / gpu.engines), 8 if effort.registers <= 128 else 4
    bounds = [
        thread.clocks * max(1, on_engine / resident),
        thread.busy * on_engine,
        thread.loaded * on_core / L1_BYTES,
        thread.from_l2 * on_core / L2_BYTES,
        effort.traffic * gpu.ghz / gpu.memory_gbs,
    ]
    clocks = max(bounds) + _UNHIDDEN * sum(bounds) + thread.before * gpu.ghz * 1e3
    return clocks * _flops_a_clock(gpu, family)


def cost(workload: Workload, config: Config, rate: float, family: Family) -> float:
    """A config's time, counted in operations at the device's peak."""
    if isinstance(workload, Composite) and config == PartsConfig():
        return cheapest_cut(workload, family)[0]
    template = lookup.template_of(config)
    effort = template.effort(workload.typical(), config)
    gpu = gpu_of(family)
    if effort.thread is not None and gpu is not None:
        return _bounded(effort, effort.thread, gpu, family) / rate
    # A GPU's threads share its arithmetic, so only too few leave any idle. A CPU's cores take work-groups in turn,
    # and the last round keeps all of them waiting.
    rounds = effort.threads * template.occupies(config, family) / family.threads
    filled = min(1, rounds) if family.gpu else rounds / (math.ceil(rounds) + 0.25)
    waits = effort.traffic * family.flops_per_byte + effort.refetched * family.flops_per_refetched_byte
    return effort.flops / (rate * filled) + waits + (_START_CLOCKS * _flops_a_clock(gpu, family) if gpu else 0)


def _launch_cost(family: Family) -> float:
    gpu = gpu_of(family)
    return LAUNCH_MICROSECONDS * gpu.ghz * 1e3 * _flops_a_clock(gpu, family) if gpu else family.flops_per_launch


def gate_pays(gated: Workload, layer: Workload, family: Family) -> bool:
    """Whether a gated layer costs no more than two of `layer`. Its tiles need twice the blocks, which may not fit."""
    own, apart = (
        min((cost(w, e.config, e.rate, family) for e in entries(w, family)), default=math.inf) for w in (gated, layer)
    )
    return own <= 2 * apart + _launch_cost(family)


def cheapest_cut(composite: Composite, family: Family) -> tuple[float, list[Workload]]:
    """The cost of running a composite in two pieces, at best, and those pieces."""
    parts, launch, cuts = composite.parts(), _launch_cost(family), []
    for at in range(1, len(parts)):
        found = (run[0] if len(run) == 1 else composite_of(run) for run in (parts[:at], parts[at:]))
        if len(pieces := [each for each in found if each is not None]) == 2:
            between = parts[at].typical().slots[0]
            stored = math.prod(between.shape) * DTYPES[between.dtype].size * family.flops_per_stored_byte
            cuts.append(
                (launch + stored + sum(_least_cost(each, family, registry.revision()) for each in pieces), pieces)
            )
    return min(cuts, key=lambda cut: cut[0], default=(math.inf, list(parts)))


@functools.lru_cache(1024)
def _least_cost(workload: Workload, family: Family, _revision: int) -> float:
    """A GPU table's rates only rank the configs of one operator. So a time there is taken without them."""
    best, gpu, typical = best_entry(workload, family), gpu_of(family), workload.typical()
    if gpu is None or isinstance(workload, Composite):
        return cost(workload, best.config, best.rate, family)
    if lookup.template_of(best.config).effort(typical, best.config).thread is not None:
        return cost(workload, best.config, FUSED_RATE, family)
    moved = sum(math.prod(slot.shape) * DTYPES[slot.dtype].size for slot in (*typical.slots, *typical.results))
    clocks = _START_CLOCKS + _OFF_PEAK * moved / (gpu.cores * L2_BYTES)
    return clocks * _flops_a_clock(gpu, family) + _OFF_PEAK * typical.flops


def best_fused(composite: Composite, family: Family) -> Config:
    """The listed config with the least cost that runs it in one kernel; `parts` only if there is none."""
    fused = [entry for entry in entries(composite, family) if entry.config != PartsConfig()]
    return min(fused, key=lambda e: cost(composite, e.config, e.rate, family)).config if fused else PartsConfig()


def hand_written(workload: Workload, family: Family, constant_weights: bool = True, only: str | None = None) -> Config:
    """The listed config with the least cost; of equals, the earliest. `only` names a template."""
    return best_entry(workload, family, constant_weights, only).config


def entries(workload: Workload, family: Family, constant_weights: bool = True, only: str | None = None) -> list[Entry]:
    """The listed configs that can run a workload, fitted to it."""
    fitted: dict[Config, Entry] = {}
    for template, refusal in lookup.candidates(workload).items():
        if refusal or template.declines_family(family) or (template.needs_constant_weights and not constant_weights):
            continue
        if only not in (None, template.name):
            continue
        for listed, rate in template.entries(workload, family):
            config = template.fit(workload, listed)
            if config not in fitted and template.misfit(workload, config, family) is None:
                fitted[config] = Entry(config, rate)
    return list(fitted.values())


def best_entry(workload: Workload, family: Family, constant_weights: bool = True, only: str | None = None) -> Entry:
    """`hand_written`, with its rate."""
    if not (fitted := entries(workload, family, constant_weights, only)):
        raise Error(f"no schedule for {family.name} fits {workload}")
    return min(fitted, key=lambda entry: cost(workload, entry.config, entry.rate, family))
