"""Neighbouring bytes or halves as one integer, and the dot product of words of four bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from .intrinsics import ELEMENTS, PREFIX
from .lanes import is_call, map_kernels

WORD = 4
"""Bytes."""

_JOIN = PREFIX + "word"
_BYTE_PAIR = PREFIX + "byte_pair"
_PAIRS = {"int8": _BYTE_PAIR, "uint8": _BYTE_PAIR, "float16": PREFIX + "half_pair", "bfloat16": PREFIX + "short_pair"}
_SCALED = PREFIX + "scaled_pair"
_DOTS = {dtype: f"{PREFIX}dot_{dtype}" for dtype in ("int8", "uint8")}

# Intel's GPU compiler turns exactly this into one dp4a, where the device has it. Written as a single expression, the
# sum is reordered first, and each word is then taken apart and put together again.
_DOT = """\
static inline int {name}(int data, int weight, int sum) {{
  {bytes}4 x = as_{bytes}4(data);
  char4 w = as_char4(weight);
  sum += x.s0 * w.s0;
  sum += x.s1 * w.s1;
  sum += x.s2 * w.s2;
  sum += x.s3 * w.s3;
  return sum;
}}"""
WRAPPERS = {
    # Without the rotation, that compiler sees through the word to its bytes, and multiplies them one by one.
    _JOIN: f"#define {_JOIN}(a, b, c, d) rotate(as_int((uchar4)((uchar)(d), (uchar)(a), (uchar)(b), (uchar)(c))), 24)",
    _BYTE_PAIR: f"#define {_BYTE_PAIR}(a, b) as_short((uchar2)((uchar)(a), (uchar)(b)))",
    _PAIRS["float16"]: f"#define {_PAIRS['float16']}(a, b) as_int((half2)((half)(a), (half)(b)))",
    _PAIRS["bfloat16"]: f"#define {_PAIRS['bfloat16']}(a, b) as_int((ushort2)((ushort)(a), (ushort)(b)))",
    _SCALED: f"#define {_SCALED}(pair, offset, scale) as_int((as_half2(pair) - (half)(offset)) * (half)(scale))",
    **{name: _DOT.format(name=name, bytes=ELEMENTS[dtype].name) for dtype, name in _DOTS.items()},
}


def word(values: Sequence[ir.Expr]) -> ir.Expr:
    """Four bytes or two halves as an int32, or two bytes as an int16; the first lowest."""
    if len(values) == 2:
        dtype = values[0].ty.dtype
        return tirx.call_pure_extern(f"int{2 * dtype.bits}", _PAIRS[str(dtype)], *values)
    return tirx.call_pure_extern("int32", _JOIN, *values)


def scaled_pair(pair: ir.Expr, offset: ir.Expr, scale: ir.Expr) -> ir.Expr:
    """`(half - offset) * scale` for both halves of an int32."""
    return tirx.call_pure_extern("int32", _SCALED, pair, offset, scale)


def dot(dtype: str, data: ir.Expr, weight: ir.Expr) -> ir.Expr:
    """The dot product of a word of `dtype` and a word of int8."""
    return tirx.call_pure_extern("int32", _DOTS[dtype], data, weight, 0)


def _called(node: Any) -> str | None:
    return str(node.args[0].value) if is_call(node, "call_pure_extern") else None


def _lower(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    analyzer = sym.Analyzer()
    aliases: dict[tirx.Var, tirx.Var] = {}

    def load_together(node: ir.Call) -> ir.Expr:
        if _called(node) not in (_JOIN, *_PAIRS.values()) or not all(
            isinstance(byte, ir.TensorLoad) for byte in node.args[1:]
        ):
            return node
        first, count, dtype = node.args[1], len(node.args) - 1, str(node.ty.dtype)
        for offset, byte in enumerate(node.args[1:]):
            if not byte.source.same_as(first.source):
                return node
            if not analyzer.can_prove_equal(byte.indices[0], first.indices[0] + offset):
                return node
        residues = analyzer.modular_set(first.indices[0])
        if first.source.scope() == "global" and residues.coeff % count == 0 and residues.base % count == 0:
            source = first.source
            if source not in aliases:
                aliases[source] = tirx.decl_buffer((source.shape[0] // count,), dtype, f"{source.name}_words")
            return tirx.BufferLoad(aliases[source], [analyzer.simplify(first.indices[0] // count)])
        together = tirx.BufferLoad(first.source, [tirx.Ramp(first.indices[0], 1, count)])
        return tirx.call_pure_extern(dtype, f"as_{ELEMENTS[dtype].name}", together)

    def accumulate(node: tirx.Add) -> ir.Expr:
        for total, term in ((node.a, node.b), (node.b, node.a)):
            if _called(term) in _DOTS.values() and isinstance(term.args[3], tirx.IntImm) and term.args[3].value == 0:
                return tirx.call_pure_extern("int32", _called(term), term.args[1], term.args[2], total)
        return node

    def store(node: tirx.BufferStore) -> Any:
        if str(node.buffer.dtype) not in ("int32", "int16"):
            return node
        return tvm_ffi.structural_map(node, [(ir.Call, load_together), (tirx.Add, accumulate)])

    def kernel(body: tirx.Stmt) -> tirx.Stmt:
        aliases.clear()
        body = tvm_ffi.structural_map(body, [(tirx.BufferStore, store)])
        declared = [tirx.DeclBuffer(words, data=source.data) for source, words in aliases.items()]
        return tirx.SeqStmt([*declared, body]) if aliases else body

    return map_kernels(func, kernel)


def LowerWords() -> tvm.transform.Pass:
    """Load a word at once where its bytes are provably neighbours, and add a dot product to its sum in one step."""
    return tirx.transform.prim_func_pass(_lower, opt_level=0, name="topi_intel.LowerWords")
