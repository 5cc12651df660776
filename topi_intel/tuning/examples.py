"""The layers that `selftest` runs: for each template and type, one that it takes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from .. import workloads
from ..choices.tables import hand_written
from ..errors import Error
from ..kernels import lookup
from ..kernels.base import Config, Template
from ..target import Family
from ..workloads import Workload
from ..workloads.draws import Draw

_DRAWS = 200


@functools.cache
def _layers() -> tuple[Workload, ...]:
    """Large enough to fill a small GPU, and quick for numpy. Most have a size that no tile divides."""
    return (
        workloads.Conv2d((1, 128, 38, 38), (128, 128, 3, 3), padding=1),
        workloads.Conv2d((1, 256, 38, 38), (248, 256, 1, 1)),
        workloads.Conv2d((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        workloads.Conv2d((1, 152, 75, 75), (152, 1, 3, 3), padding=1, groups=152),
        workloads.Conv2dTranspose((1, 128, 27, 27), (128, 64, 4, 4), stride=2, padding=1),
        workloads.InvertedResidual((1, 24, 38, 38), (144, 24, 1, 1), 3, 24, padding=1),
        workloads.PooledConv2d((1, 3, 224, 224), (64, 3, 7, 7), 3, 2, 3, 2, 1),
        workloads.Excitation((1, 480, 14, 14), 20, 480),
        workloads.Dense((197, 768), (1000, 768)),
        workloads.NarrowDense((1, 2048), (2040, 2048)),
        workloads.Matmul((12, 197, 64), (12, 64, 197)),
        workloads.Attention((1, 12, 197, 64), (1, 12, 197, 64), (1, 12, 197, 64), scale=0.125),
        workloads.Norm((1576, 768)),
        workloads.Norm((1, 72, 75, 75), axes=(1, 2, 3), packed=True),
        workloads.Reduce((1576, 768)),
        workloads.ByteRange((1576, 768)),
        workloads.Softmax((12, 197, 197)),
        workloads.Pool2d((1, 72, 111, 111), 3, stride=2, padding=1),
        workloads.GlobalPool((1, 1000, 28, 28)),
        workloads.Elementwise((1, 72, 111, 111), packed=True),
        workloads.FlattenAndUnpad((8, 197, 768), 1000),
        workloads.PadAndUnflatten((1000, 768), (8, 197)),
    )


def _offers(template: Template[Any, Any]) -> Iterator[Workload]:
    """The listed layers, and then the operators' own examples, which is all that a user's operator has."""
    yield from (layer for layer in _layers() if isinstance(layer, template.operators))
    draw = Draw(0)
    for kind in template.operators * _DRAWS:
        with contextlib.suppress(Error, NotImplementedError):
            yield kind.examples(draw)


def example(template: Template[Any, Any], dtype: str, family: Family) -> tuple[Workload, Config] | None:
    """A workload and the template's hand-written config for it; None if it takes nothing of that type."""
    for offer in _offers(template):
        with contextlib.suppress(Error, TypeError):
            workload = dataclasses.replace(offer, dtype=dtype)  # type: ignore[call-arg]
            if lookup.candidates(workload)[template] is None:
                return workload, hand_written(workload, family, only=template.name)
    return None
