"""Tensors with an axis of 0, which take no kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from ...shapes.sizes import is_open
from ...shapes.symbolic import relax_shape
from ..network import device_constant


def empty_tensor(shape: Sequence[int], dtype: Any) -> Any:
    """An array; or with open sizes besides, a reshaped constant."""
    if not is_open(*shape):
        return np.empty(shape, dtype)
    # Relax reads a 0 as the input's size along that axis, so the constant has the same rank.
    return relax.op.reshape(device_constant(np.empty([0] * len(shape), dtype)), relax_shape(shape))
