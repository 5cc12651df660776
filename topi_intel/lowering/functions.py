"""exp, erf and tanh in line on the CPU, whose runtime would call its library and save every register around the call.

Each is a minimax fit, with a relative error below 4e-7. NaN stays NaN, and the limits are exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..target import family_of
from .intrinsics import PREFIX
from .lanes import is_call


def _polynomial(x: str, coefficients: Sequence[float]) -> str:
    first, *rest = coefficients
    return f"{first!r}f + {x} * ({_polynomial(x, rest)})" if rest else f"{first!r}f"


def _saturating(name: str, reach: float, above: Sequence[float], below: Sequence[float]) -> str:
    """An odd function that is 1 from `reach` on."""
    return f"""static inline float {PREFIX}{name}(float x) {{
  float t = x * x, one = x < 0.0f ? -1.0f : 1.0f;
  float y = x * ({_polynomial("t", above)}) / ({_polynomial("t", below)});
  return (t > {reach**2:.2f}f) | (y * y > 1.0f) ? one : y;
}}"""


# x = n ln 2 + r. Adding 1.5 * 2^23 rounds to n, and leaves n + 126 in the low bits: the exponent of 2^(n - 1), which
# is finite wherever the result is, and zero from x = -87 down.
_EXP = f"""static inline float {PREFIX}exp(float x) {{
  x = x < -87.5f ? -87.5f : x;
  x = x > 88.8f ? 88.8f : x;
  float rounded = x * 1.44269504f + 12583038.0f, n = rounded - 12583038.0f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  return ({_polynomial("r", (2.0, 1.9999994, 0.999983013, 0.333352715, 0.0837958604, 0.0165806282))})
    * as_float(as_uint(rounded) << 23);
}}"""

WRAPPERS = {
    PREFIX + "exp": _EXP,
    PREFIX + "erf": _saturating(
        "erf",
        3.9,
        (1.12837911, 0.189667001, 0.0526681244, 0.00373835885, 0.000285063317, 2.06648201e-06),
        (1.0, 0.501420796, 0.113819048, 0.0149143012, 0.00115738087, 3.82701728e-05),
    ),
    PREFIX + "tanh": _saturating(
        "tanh",
        9.0,
        (1.0, 0.133810267, 0.00349558867, 2.06090917e-05, 1.33546738e-08),
        (1.0, 0.467143416, 0.025876984, 0.000328563561, 7.77656339e-07),
    ),
}


def InlineFunctions() -> tvm.transform.Pass:
    """On the CPU, call the wrappers in the place of OpenCL's functions of float32."""

    def call(node: ir.Call) -> ir.Expr:
        for name in WRAPPERS:
            if is_call(node, name.removeprefix(PREFIX)) and str(node.ty.dtype) == "float32":
                return tirx.call_pure_extern("float32", name, *node.args)
        return node

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        on_gpu = family_of(func.attrs["target"]).gpu
        return func if on_gpu else func.with_body(tvm_ffi.structural_map(func.body, [(ir.Call, call)]))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.InlineFunctions")
