"""PyTorch's objects, told without importing torch: whoever holds one has imported it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..dtypes import teach_numpy


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_program(source: Any) -> bool:
    """Whether a source is what `torch.export.export` returns, or a graph from `torch.compile`."""
    exported = getattr(sys.modules.get("torch.export"), "ExportedProgram", ())
    return isinstance(source, (exported, getattr(sys.modules.get("topi_intel.pytorch.program"), "Program", ())))


def to_array(tensor: Any) -> np.ndarray:
    """A tensor's own memory, with its strides. `Tensor.numpy` lacks bfloat16, and forbids resizing from then on."""
    torch, tensor = sys.modules["torch"], tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        teach_numpy("bfloat16")
        return np.from_dlpack(tensor.view(torch.int16)).view("bfloat16")
    return np.from_dlpack(tensor)


def to_tensor(array: np.ndarray) -> Any:
    """An array's own memory."""
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
