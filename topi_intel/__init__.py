"""The Intel Graphics backend and schedule library for Apache TVM.

Names load on first use, so that running a saved model imports neither TVM nor ONNX.
"""

import importlib
from typing import Any

from .errors import Error

__version__ = "0.1.0"
__all__ = [
    "Decoder",
    "Error",
    "Model",
    "compile",
    "compute",
    "configs",
    "declined",
    "load",
    "onnx_backend",
    "operators",
    "pack_weights",
    "passes",
    "schedule",
    "tune",
    "use_log",
    "workloads",
]

_HOMES = {
    "Decoder": "generation",
    "Model": "runtime",
    "compile": "compiling",
    "configs": "api",
    "declined": "api",
    "load": "runtime",
    "pack_weights": "api",
    "schedule": "api",
    "tune": "tuning",
    "use_log": "choices",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
