"""Search, measurement and remote workers.

Names load on first use, so that the process that times kernels imports no TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .report import Report
    from .tuner import tune

__all__ = ["Report", "tune"]

_HOMES = {"Report": "report", "tune": "tuner"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
