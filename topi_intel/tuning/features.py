"""A workload and a config as numbers for the cost model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..choices.predictions import with_known_threads
from ..choices.tables import cost
from ..kernels.base import Config
from ..kernels.lookup import template_of
from ..target import Family
from ..workloads import Workload


def _numbers(prefix: str, described: Workload | Config) -> dict[str, float]:
    """Every field, so that a new knob or attribute needs no change here. A word becomes a column of its own."""
    numbers: dict[str, float] = {}
    for name, value in described.to_json().items():
        if isinstance(value, list):
            numbers |= {f"{prefix}{name}{axis}": v for axis, v in enumerate(value) if isinstance(v, int | float)}
        elif isinstance(value, int | float):
            numbers[prefix + name] = value
        else:
            numbers[f"{prefix}{name}={value}"] = 1
    return numbers


def features(workload: Workload, config: Config, family: Family) -> dict[str, float]:
    """The ratios are what carries over from one workload to another."""
    effort, flops = template_of(config).effort(workload, config), max(workload.flops, 1)
    blocks, pixels = getattr(config, "blocks", 1), getattr(config, "pixels", 1)
    return {
        **_numbers("workload ", workload),
        **_numbers("", config),
        **dataclasses.asdict(effort),
        "flops": effort.flops / flops,
        "traffic": effort.traffic / flops,
        "cost": cost(workload, config, 1.0, with_known_threads(family)) / flops,
        "work": math.log2(flops),
        "work of a thread": effort.flops / max(effort.threads, 1),
        "sums": blocks * pixels,
        "reuse": blocks * pixels / (blocks + pixels),
    }


def matrix(rows: Sequence[dict[str, float]]) -> np.ndarray:
    """A column for each feature that any row has; zero where a row lacks it."""
    names = sorted({name for row in rows for name in row})
    return np.array([[row.get(name, 0) for name in names] for row in rows], np.float32)
