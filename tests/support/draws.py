"""For each template, seeded draws of workloads that it takes."""

import topi_intel
from topi_intel import registry
from topi_intel.target import FAMILIES

_PORTABLE = FAMILIES["intel/portable"]
NAMES = [name for name, template in registry.templates().items() if not template.declines_family(_PORTABLE)]
"""Those that every family has. The rest have tests of their own."""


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
