"""Constants that float16 cannot hold: large ones, and weights that would vanish."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm

from ...dtypes import DTYPES
from ...errors import Error
from ...ir import array_of, bindings_of, op_name
from .fragile import masked
from .roles import Role, peak_of, read_steps

LARGEST = DTYPES["float16"].highest
SMALLEST = float(np.finfo(np.float16).smallest_normal) / 16
"""Below this, float16 keeps fewer than 7 of its 11 bits."""

_WAY_OUT = 'use precision "float32", or rescale that layer'


def _checked_peak(array: np.ndarray, what: str) -> float:
    """The largest finite magnitude, which float16 must reach."""
    peak = peak_of(array)
    if peak > LARGEST:
        raise Error(f"{what} holds {peak:.3g}, outside float16's range of ±{LARGEST:.0f}; {_WAY_OUT}")
    return peak


def half_weight(weight: np.ndarray, operator: str, dtype: str) -> np.ndarray:
    """Weights in a 16-bit type, unless that would make them infinite or leave little of them."""
    if dtype == "bfloat16":  # It has float32's range.
        return weight.astype(dtype)
    what = f"the weight of shape {weight.shape} of a {operator}, with any BatchNorm folded in,"
    peak = _checked_peak(weight, what)
    if 0 < peak < SMALLEST:
        raise Error(f"{what} holds nothing above {peak:.3g}, too small for float16's range; {_WAY_OUT}")
    return weight.astype(np.float16)


def CheckConstants() -> tvm.transform.Pass:
    """Refuse a constant that would carry a layer's input out of float16's range. `ToHalf` checks the weights.

    So a mask passes. A constant that is added, and is huge throughout, is no mask.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        calls = {binding.var: binding.value for binding in bindings_of(module["main"])}
        steps = read_steps(module, bindings_of(module["main"]))
        in_half = {value for step in steps if step.role is Role.LAYER for value in step.inputs}
        for step in (step for step in steps if step.role is Role.MASK):
            call, others = calls[step.var], [other for other in steps if other.role is not Role.MASK]
            reaches = not in_half.isdisjoint(masked(others, [step.var]))
            for array in map(array_of, step.inputs):
                if array is None or array.dtype != np.float32:
                    continue
                if reaches or (op_name(call) in ("add", "subtract") and (np.abs(array) > LARGEST).all()):
                    reader = call.args[0].name_hint if op_name(call) == "call_tir" else op_name(call)
                    _checked_peak(array, f"a constant of shape {array.shape}, read by {reader},")
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.CheckConstants")
