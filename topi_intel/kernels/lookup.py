"""Which templates and configs a workload can have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import registry
from ..errors import Error
from ..target import Family
from ..workloads import Dense, NarrowDense, Workload
from .base import Config, Template


def template_of(config: Config) -> Template[Any, Any]:
    """The template that a config belongs to."""
    return registry.templates()[config.template]


def _refusal(template: Template[Any, Any], workload: Workload) -> str | None:
    if isinstance(workload, Dense | NarrowDense) and workload.gated and not template.takes_gates:
        return "it takes no gated layer"
    return "it needs fixed sizes" if not template.takes_open_sizes and workload.symbols else template.declines(workload)


def candidates(workload: Workload) -> dict[Template[Any, Any], str | None]:
    """The templates of the workload's operator, each with its reason to decline, or None."""
    return {t: _refusal(t, workload) for t in registry.templates().values() if isinstance(workload, t.operators)}


def space(workload: Workload, family: Family) -> list[Config]:
    """The search space, over all templates that take the workload."""
    willing = [template for template, reason in candidates(workload).items() if reason is None]
    willing = [template for template in willing if template.declines_family(family) is None]
    return [config for template in willing for config in template.space(workload, family)]


def declines_config(workload: Workload, config: Config, family: Family) -> str | None:
    """Why a config, once fitted to the workload, cannot be used for it on the family."""
    template = template_of(config)
    if not isinstance(workload, template.operators):
        return f"{template.name} is not a template for {workload.operator}"
    reason = _refusal(template, workload) or template.declines_family(family)
    reason = reason or template.misfit(workload, template.fit(workload, config), family)
    return reason and f"{template.name} declines: {reason}"


def config_from_json(record: Mapping[str, Any]) -> Config:
    """The inverse of `Config.to_json`. A knob that is left out takes its default."""
    knobs, known = dict(record), registry.templates()
    name = knobs.pop("template", None)
    if not isinstance(name, str) or name not in known:
        raise Error(f"unknown template {name!r}, which is not installed or not imported; there are {', '.join(known)}")
    kind = known[name].config
    if unknown := sorted(set(knobs) - set(kind.__dataclass_fields__) | set(knobs) & {"template"}):
        raise Error(f"{name} has no knob {', '.join(map(repr, unknown))}")
    config: Config = kind(**knobs)
    return config
