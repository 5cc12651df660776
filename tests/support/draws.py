"""For each template, seeded draws of workloads that it takes."""

import topi_intel
from topi_intel import registry
from topi_intel.target import FAMILIES, cpu_family


def _templates_on(family):
    return [name for name, each in registry.templates().items() if name != "parts" and not each.declines_family(family)]


NAMES = _templates_on(FAMILIES["intel/portable"])
"""Those that every family has. The rest have tests of their own."""
CPU_NAMES = [name for name in _templates_on(cpu_family(16)) if name not in _templates_on(FAMILIES["intel/xe2"])]
"""Those that no GPU has."""


def draw_workload(name, draw):
    template = registry.templates()[name]
    for _ in range(10_000):
        try:
            workload = draw.one(*template.operators).examples(draw)
        except topi_intel.Error:  # The kernel is larger than the image.
            continue
        if template.declines(workload) is None:
            return workload
    raise AssertionError(f"{name} takes none of its operators' examples")
