"""What a user could change to get more from the device."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from .. import notices
from ..kernels import lookup
from ..runtime import Device
from ..support.text import printable
from ..target import MATRIX_ENGINES, Family
from ..workloads import Workload


def suggest_half(device: Device, family: Family, workloads: Iterable[Workload]) -> None:
    """Say that float32 leaves the matrix engines idle, or that the driver does."""
    if device.dpas_hazard and MATRIX_ENGINES not in family.features:
        notices.log(logging.WARNING, "%s", printable(device.dpas_hazard))
    if MATRIX_ENGINES not in device.features & family.features:
        return
    for half in (workload.at_precision("float16") for workload in workloads if workload.dtype == "float32"):
        if any(MATRIX_ENGINES in t.requires and not refusal for t, refusal in lookup.candidates(half).items()):
            notices.log(
                logging.WARNING,
                '%s has matrix engines, which float32 leaves idle; precision "float16" would run this model\'s '
                "convolutions and matrix products on them",
                printable(device.name),
            )
            return
