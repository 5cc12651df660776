"""Constants that float16 cannot hold: large ones, and weights that would vanish."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...errors import Error
from ...ir import array_of, op_name
from ...operators.anchors import anchored
from .sums import PRODUCTS

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal) / 16
"""Below this, float16 keeps fewer than 7 of its 11 bits."""

_WAY_OUT = 'use precision "float32", or rescale that layer'
# Their constants are only compared with, in float32, and exporters write "no bound" as the largest float.
_BOUNDS = frozenset("maximum minimum equal not_equal less less_equal greater greater_equal".split())


def _checked_peak(array: np.ndarray, what: str) -> float:
    """The largest finite magnitude, which float16 must reach."""
    peak = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
    if peak > LARGEST:
        raise Error(f"{what} holds {peak:.3g}, outside float16's range of ±{LARGEST:.0f}; {_WAY_OUT}")
    return peak


def narrowed_weight(weight: np.ndarray, operator: str) -> np.ndarray:
    """Weights in float16, unless that would make them infinite or leave little of them."""
    what = f"the weight of shape {weight.shape} of a {operator}, with any BatchNorm folded in,"
    peak = _checked_peak(weight, what)
    if 0 < peak < SMALLEST:
        raise Error(f"{what} holds nothing above {peak:.3g}, too small for float16's range; {_WAY_OUT}")
    return weight.astype(np.float16)


def CheckConstants() -> tvm.transform.Pass:
    """Refuse a constant that would carry a result out of float16's range. `ToHalf` checks the weights."""

    def check(call: relax.Expr) -> None:
        name = op_name(call)
        if not name or name in _BOUNDS or name in PRODUCTS or anchored(call):
            return
        for operand in (field for arg in call.args for field in getattr(arg, "fields", [arg])):
            array = array_of(operand)
            if array is not None and array.dtype == np.float32:
                reader = call.args[0].name_hint if name == "call_tir" else name
                _checked_peak(array, f"a constant of shape {array.shape}, read by {reader},")

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        for block in module["main"].body.blocks:
            for binding in block.bindings:
                check(binding.value)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.CheckConstants")
