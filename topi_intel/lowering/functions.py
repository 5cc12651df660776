"""exp, erf and tanh in line, where OpenCL's own are slow.

The CPU runtime would call its library, and save every register around the call. There each is a minimax fit, with a
relative error below 4e-7. On a GPU, exp takes a dozen instructions and erf reads a table. So a kernel that stores only
halves takes the hardware's exponential, and the same fits. NaN stays NaN, and the limits are exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir import collect
from ..target import family_of
from .intrinsics import PREFIX, BlockAccess
from .lanes import is_call


def _polynomial(x: str, coefficients: Sequence[float]) -> str:
    first, *rest = coefficients
    return f"{first!r}f + {x} * ({_polynomial(x, rest)})" if rest else f"{first!r}f"


def _saturating(name: str, divide: str, reach: float, above: Sequence[float], below: Sequence[float]) -> str:
    """An odd function that is 1 from `reach` on."""
    return f"""static inline float {PREFIX}{name}(float x) {{
  float t = x * x, one = x < 0.0f ? -1.0f : 1.0f;
  float y = {divide.format(f"x * ({_polynomial('t', above)})", f"({_polynomial('t', below)})")};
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

_FITS = {
    "erf": (
        3.9,
        (1.12837911, 0.189667001, 0.0526681244, 0.00373835885, 0.000285063317, 2.06648201e-06),
        (1.0, 0.501420796, 0.113819048, 0.0149143012, 0.00115738087, 3.82701728e-05),
    ),
    "tanh": (
        9.0,
        (1.0, 0.133810267, 0.00349558867, 2.06090917e-05, 1.33546738e-08),
        (1.0, 0.467143416, 0.025876984, 0.000328563561, 7.77656339e-07),
    ),
}
_NATIVE = "native_"
# A GPU's are its math unit's instructions, on which its `exp` and its division are built too. The CPU runtime, which
# alone has this extension, gives `native_` functions only 12 bits.
_UNIT = f"""#ifdef cl_intel_vec_len_hint
#define {PREFIX}exp2 exp2
#define {PREFIX}divide(x, y) ((x) / (y))
#else
#define {PREFIX}exp2 native_exp2
#define {PREFIX}divide(x, y) native_divide(x, y)
#endif
"""
WRAPPERS = {
    PREFIX + "exp": _EXP,
    PREFIX + _NATIVE + "exp": _UNIT + f"#define {PREFIX}{_NATIVE}exp(x) {PREFIX}exp2((x) * 1.44269504f)",
    **{PREFIX + name: _saturating(name, "{} / {}", *fit) for name, fit in _FITS.items()},
    **{
        PREFIX + _NATIVE + name: _UNIT + _saturating(_NATIVE + name, PREFIX + "divide({}, {})", *_FITS[name])
        for name in _FITS
    },
}


def _stores_halves(func: tirx.PrimFunc) -> bool:
    """Whether all that a kernel writes to global memory is float16."""
    stored = {
        str(node.buffer.dtype) for node in collect(func.body, tirx.BufferStore) if node.buffer.scope() == "global"
    }
    accesses = map(BlockAccess.of, collect(func.body, ir.Call))
    return stored | {access.dtype for access in accesses if access and access.action == "write"} == {"float16"}


def _over_sigmoid(node: tirx.Div) -> ir.Expr:
    """`x / (1 + exp(y))`. Where the reciprocal is flushed to zero, so would a half be."""
    if not isinstance(node.b, tirx.Add):
        return node
    for one, power in ((node.b.a, node.b.b), (node.b.b, node.b.a)):
        is_exp = is_call(power, "call_pure_extern") and power.args[0].value == PREFIX + _NATIVE + "exp"
        if is_exp and isinstance(one, tirx.FloatImm) and one.value == 1:
            return tirx.call_pure_extern("float32", PREFIX + "divide", node.a, node.b)
    return node


def InlineFunctions() -> tvm.transform.Pass:
    """Call the wrappers in the place of OpenCL's functions of float32."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])
        if family.gpu and not (family.sub_groups and _stores_halves(func)):  # Only Intel's `native_` are known to us.
            return func

        def call(node: ir.Call) -> ir.Expr:
            for name in ("exp", *_FITS):
                if is_call(node, name) and str(node.ty.dtype) == "float32":
                    return tirx.call_pure_extern("float32", PREFIX + _NATIVE * family.gpu + name, *node.args)
            return node

        return func.with_body(tvm_ffi.structural_map(func.body, [(ir.Call, call), (tirx.Div, _over_sigmoid)]))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.InlineFunctions")
