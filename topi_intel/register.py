"""The `tvm.backends` entry point. It runs inside `import tvm`, so the rest of the package loads only on use."""

from __future__ import annotations

import functools
from typing import Any

from .target import FAMILIES, KEY, tvm_config


def _relax_pipeline() -> Any:
    from .graph.pipeline import executable_pipeline

    return executable_pipeline()


def _tir_pipeline() -> Any:
    from .lowering.pipeline import tir_pipeline

    return tir_pipeline()


@functools.cache
def register() -> None:
    """Register the targets, and the Relax and TIR pipelines named `intel_graphics`."""
    from tvm import relax, target, tirx

    for name, family in FAMILIES.items():
        target.register_tag(name, tvm_config(family), override=True)
    relax.pipeline.PIPELINE_MAP[KEY] = _relax_pipeline
    tirx.register_tir_pipeline(KEY, _tir_pipeline)
