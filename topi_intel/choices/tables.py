"""The hand-written choices in schedules/, and the estimate that picks among them."""

from __future__ import annotations

import functools
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import Error
from ..kernels import lookup
from ..kernels.base import Config
from ..support.paths import data_folder
from ..target import Family
from ..workloads import BYTES, Workload

_OF_BYTES = "-int8"
"""After a template's name: the entries that take the place of its others for int8 and uint8."""
_MORE = "-more"
"""Likewise: entries that follow those of the base, rather than take their place."""


@dataclass(frozen=True)
class Entry:
    """One hand-written config."""

    config: Config
    rate: float
    """Its speed as a share of the device's peak, where its tiles fit and fill the device."""


def _configs(template: str, knobs: Mapping[str, Any]) -> Iterator[Config]:
    """A knob may have a list of values, each of which gives a config."""
    for values in itertools.product(*(value if isinstance(value, list) else [value] for value in knobs.values())):
        yield lookup.config_from_json({"template": template, **dict(zip(knobs, values, strict=True))})


@functools.cache
def _entries(table: str) -> dict[str, list[Entry]]:
    """A table's entries by template. For a template that it leaves out, those of the table it names as `base`."""
    content = tomllib.loads((data_folder("schedules") / f"{table}.toml").read_text(encoding="utf-8"))
    entries = dict(_entries(content.pop("base"))) if "base" in content else {}
    for name, rows in content.items():
        key = name.removesuffix(_MORE)
        template, inherited = key.removesuffix(_OF_BYTES), entries[key] if key != name else []
        own = [Entry(config, row["rate"]) for row in rows for config in _configs(template, row["config"])]
        entries[key] = [*inherited, *own]
    return entries


def estimate(workload: Workload, config: Config, rate: float, family: Family) -> float:
    """A config's time, counted in operations at the device's peak."""
    template = lookup.template_of(config)
    effort = template.effort(workload.typical(), config)
    # A GPU's threads share its arithmetic, so only too few leave any idle. A CPU's cores take work-groups in turn,
    # and the last round keeps all of them waiting.
    rounds = effort.threads * template.occupies(config, family) / family.threads
    filled = min(1, rounds) if family.gpu else rounds / (math.ceil(rounds) + 0.25)
    waits = effort.traffic * family.flops_per_byte + effort.refetched * family.flops_per_refetched_byte
    return effort.flops / (rate * filled) + waits


def hand_written(workload: Workload, family: Family, constant_weights: bool = True, only: str | None = None) -> Config:
    """The listed config with the least estimated time; of equals, the earliest. `only` names a template."""
    times: dict[Config, float] = {}
    for template, refusal in lookup.candidates(workload).items():
        if refusal or template.declines_family(family) or (template.needs_constant_weights and not constant_weights):
            continue
        if only not in (None, template.name):
            continue
        entries = _entries(family.table)
        listed = entries.get(template.name + _OF_BYTES * (workload.dtype in BYTES)) or entries.get(template.name)
        for entry in listed or [Entry(*pair) for pair in template.defaults(family).items()]:
            config = template.fit(workload, entry.config)
            if config not in times and template.misfit(workload, config, family) is None:
                times[config] = estimate(workload, config, entry.rate, family)
    if not times:
        raise Error(f"no schedule for {family.name} fits {workload}")
    return min(times, key=times.__getitem__)
