"""Search, measurement and remote workers.

Names load on first use, so that the process that times kernels imports no TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .logs import merge_logs, prune_log, show_log
    from .report import Report
    from .tuner import tune

__all__ = ["Report", "merge_logs", "prune_log", "show_log", "tune"]

_HOMES = {"Report": "report", "merge_logs": "logs", "prune_log": "logs", "show_log": "logs", "tune": "tuner"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
