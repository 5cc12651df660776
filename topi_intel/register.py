"""The `tvm.backends` entry point. It runs inside `import tvm`, so the rest of the package loads only on use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .errors import Error
from .target import KEY, TARGETS, tvm_config

_OPAQUE = 8
"""The `op_pattern` that a template's function has."""


def _relax_pipeline(transform_params: bool = False) -> Any:
    from .graph.pipeline import executable_pipeline

    return executable_pipeline(transform_params)


def _tir_pipeline() -> Any:
    from .lowering.pipeline import tir_pipeline

    return tir_pipeline()


def _by_target(ours: Callable[[], Any], own: Any) -> Any:
    """A pass that is `ours()` for a module with one of our targets, and `own` for any other."""
    import tvm

    def transform(module: Any, _context: Any) -> Any:
        functions = [func for func in module.functions.values() if "target" in func.attrs]
        if any(KEY in func.attrs["target"].keys for func in functions):
            return ours()(module)
        for func in functions:
            if func.attrs["target"].host is not None and func.attrs.get("op_pattern") == _OPAQUE:
                _refuse_ours(func)
        return own(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.ByTarget")


def _refuse_ours(func: Any) -> None:
    from .kernels.function import Choice

    if Choice.of(func) is not None:
        raise Error(
            f"a function that topi_intel scheduled cannot be built for the target {func.attrs['target'].kind.name!r}; "
            f"give the target {KEY!r}, whose tir_pipeline lowers its sub-groups"
        )


def _default_pipeline(own: Callable[..., Any], **options: Any) -> Any:
    """TVM's default TIR pipeline takes it that a warp runs in lock step, and so would get our targets' sums wrong."""
    lower, finish_host, finish_device = own(**options)
    return (
        _by_target(lambda: _tir_pipeline()[0], lower),
        finish_host,
        lambda: _by_target(lambda: _tir_pipeline()[2](), finish_device()),
    )


@functools.cache
def register() -> None:
    """Register the targets, and the Relax and TIR pipelines named `intel_graphics`. The second is their default."""
    from tvm import relax, target, tirx
    from tvm.s_tir.pipeline import default_s_tir_pipeline

    for name, family in TARGETS.items():
        target.register_tag(name, tvm_config(family), override=True)
    relax.pipeline.PIPELINE_MAP[KEY] = _relax_pipeline
    tirx.register_tir_pipeline(KEY, _tir_pipeline)
    tirx.register_tir_pipeline("s_tir", functools.partial(_default_pipeline, default_s_tir_pipeline))
