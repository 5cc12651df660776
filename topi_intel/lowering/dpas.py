"""XMX's one instruction, `dpas`: as a tensor intrinsic, and as OpenCL that runs on any device.

It adds the product of 8 rows of 32 bytes and a column for each lane to 8 sums a lane. A row is cut in order among the
lanes, an *item* each. A lane holds its column as 8 words, with the lowest terms in the lowest bits.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx
from tvm.script import tirx as T

from ..dtypes import DTYPES, HALVES
from ..errors import Error
from .intrinsics import ELEMENTS, PREFIX
from .lanes import is_call

ROWS = 8
WORDS = 8
LARGE_REGISTERS = "pragma_topi_intel_large_registers"
"""Loop annotation: the kernel takes 256 registers a thread, and so runs with half as many threads."""

_EXTENSION = "defined(cl_intel_subgroup_matrix_multiply_accumulate)"
# A device with 8-lane XMX compiles the 16-lane overloads too, and gets them wrong. It has neither of these.
_WIDE = "(defined(cl_intel_subgroup_matrix_multiply_accumulate_tf32) || defined(cl_intel_subgroup_2d_block_io))"
_BUILTINS = {
    "float16": "f16_f16_matrix_mad_k16",
    "bfloat16": "bf16_bf16_matrix_mad_k16",
    "int8": "i8_i8_matrix_mad_k32",
    "uint8": "u8_i8_matrix_mad_k32",
}

# Each operand must reach the builtin as one vector. Scalars that live across a loop's back edge are copied, and spill.
# Old drivers have the float16 builtin, but do not declare it.
# The emulation's loop is not unrolled, since the CPU runtime would be slow to build a tile.
_WRAPPER = """\
#if {present}
{sum}8 __attribute__((overloadable)) intel_sub_group_{builtin}({carrier}8, int8, {sum}8);
typedef {sum}8 __attribute__((aligned(4), may_alias)) {name}_sums;
typedef {carrier}8 __attribute__((aligned(2), may_alias)) {name}_rows;
typedef int8 __attribute__((aligned(4), may_alias)) {name}_columns;
#define {name}({a}, {b}, {c}) *({name}_sums*)&c0 = intel_sub_group_{builtin}( \\
  *({name}_rows*)&a0, *({name}_columns*)&b0, *({name}_sums*)&c0)
#else
static inline {sum}8 {name}_emulated(uint8 a, int8 b, {sum}8 c) {{
  int word = 0;
  _Pragma("unroll 1") do {{
{terms}
    b = b.s12345670;
  }} while (++word < 8);
  return c;
}}
#define {name}({a}, {b}, {c}) vstore8({name}_emulated( \\
  convert_uint8(as_{bits}8(({item}8)({a}))), (int8)({b}), vload8(0, &c0)), 0, &c0)
#endif"""


@dataclass(frozen=True)
class Dpas:
    """One form of the instruction."""

    dtype: str
    """Of the rows' terms. The columns' are the same floats, or int8."""
    lanes: int

    @property
    def name(self) -> str:
        return f"{PREFIX}dpas_{self.dtype}_{self.lanes}"

    @staticmethod
    def of(node: Any) -> "Dpas | None":
        """The form that a node calls, if it calls one."""
        if not (is_call(node, "call_extern") and node.args[0].value.startswith(PREFIX + "dpas_")):
            return None
        *_, dtype, lanes = node.args[0].value.split("_")
        return Dpas(dtype, int(lanes))

    @property
    def per_word(self) -> int:
        return 4 // np.dtype(self.dtype).itemsize

    @property
    def depth(self) -> int:
        """Terms that one instruction adds to each sum."""
        return WORDS * self.per_word

    @property
    def per_item(self) -> int:
        return self.depth // self.lanes

    @property
    def item_dtype(self) -> str:
        return self.dtype if self.per_item == 1 else f"int{256 // self.lanes}"

    @property
    def sum_dtype(self) -> str:
        return DTYPES[self.dtype].accumulator

    @property
    def column_dtype(self) -> str:
        return self.dtype if self.dtype in HALVES else "int8"

    def _part(self, packed: ir.Expr, part: Any, dtype: str) -> ir.Expr:
        if str(packed.ty.dtype) != dtype:
            bits = np.dtype(dtype).itemsize * 8
            packed = packed.astype("int32") >> (part * bits).astype("int32")
            packed = tirx.reinterpret(dtype, packed.astype("int16")) if dtype in HALVES else packed.astype(dtype)
        return packed.astype(self.sum_dtype)

    def term(self, item: Any, column: ir.Expr, word: Any, part: Any) -> ir.Expr:
        """One product: of a part of a column's word, and of the row whose items are `item(lane)`."""
        if self.per_item == self.per_word:
            owner, element = word, part
        else:
            owner, element = word * 2 + (part if self.per_item == 1 else part // 2), part % 2
        weight = self._part(column, part, self.column_dtype)
        return self._part(item(owner), element, self.dtype) * weight

    def call(self, *elements: ir.Expr) -> ir.Expr:
        """The instruction on a lane's eight items, its eight words and its eight sums, each from a private array."""
        return tirx.call_extern("void", self.name, *elements)

    def wrapper(self) -> str:
        """The builtin where the device has it, else the same sums from broadcasts."""
        row, column, total = (ELEMENTS[each].name for each in (self.dtype, self.column_dtype, self.sum_dtype))
        widen = "as_float{0}(convert_uint{0}({1}) << 16)" if self.dtype == "bfloat16" else f"convert_{total}{{}}({{}})"
        terms = []
        for part in range(self.per_word):
            owner, element = divmod(part, self.per_item)
            values = (f"sub_group_broadcast(a.s{m}, word * {self.lanes // WORDS} + {owner})" for m in range(ROWS))
            rows = ", ".join(f"as_{row}{self.per_word}({value}).s{element}" for value in values)
            weight = widen.format("", f"as_{column}{self.per_word}(b.s0).s{part}")
            terms.append(f"    c += {widen.format(8, f'({row}8)({rows})')} * {weight};")
        item = ELEMENTS[self.item_dtype]
        return _WRAPPER.format(
            present=_EXTENSION if self.lanes == 8 else f"{_EXTENSION} && {_WIDE}",
            name=self.name,
            builtin=_BUILTINS[self.dtype],
            sum=total,
            item=item.name,
            bits=item.carrier,
            carrier=item.carrier if self.dtype == "uint8" else item.carrier[1:],
            terms="\n".join(terms),
            **{letter: ", ".join(f"{letter}{index}" for index in range(8)) for letter in "abc"},
        )


def _call(dpas: Dpas, lane: ir.Expr, *buffers: Any) -> ir.Expr:
    return dpas.call(*(buffer[index, lane] for buffer in buffers for index in range(8)))


def _term(dpas: Dpas, rows: Any, columns: Any, row: Any, lane: Any, word: Any, part: Any) -> ir.Expr:
    return dpas.term(lambda owner: rows[row, owner], columns[word, lane], word, part)


@functools.cache
def intrinsic(dpas: Dpas) -> str:
    """The name to `tensorize` with. The loops are row, lane, word and part, over stages in `local` scope."""
    lanes, parts = dpas.lanes, dpas.per_word
    Rows, Columns, Sums = (
        functools.partial(T.Buffer, (8, lanes), dtype, offset_factor=1, scope="local")
        for dtype in (dpas.item_dtype, "int32", dpas.sum_dtype)
    )

    @T.prim_func(s_tir=True)
    def description(rows: Rows(), columns: Columns(), sums: Sums()):  # type: ignore[no-untyped-def,valid-type]
        with T.sblock("root"):
            T.reads(sums[0:8, 0:lanes], rows[0:8, 0:lanes], columns[0:8, 0:lanes])
            T.writes(sums[0:8, 0:lanes])
            for m, n, w, p in T.grid(ROWS, lanes, WORDS, parts):
                with T.sblock("update"):
                    row, lane, word, part = T.axis.remap("SSRR", [m, n, w, p])
                    sums[row, lane] = sums[row, lane] + _term(dpas, rows, columns, row, lane, word, part)

    @T.prim_func(s_tir=True)
    def implementation(rows: Rows(), columns: Columns(), sums: Sums()):  # type: ignore[no-untyped-def,valid-type]
        with T.sblock("root"):
            T.reads(sums[0:8, 0:lanes], rows[0:8, 0:lanes], columns[0:8, 0:lanes])
            T.writes(sums[0:8, 0:lanes])
            for lane in T.thread_binding(lanes, "threadIdx.x"):
                T.evaluate(_call(dpas, lane, rows, columns, sums))

    s_tir.TensorIntrin.register(dpas.name, description, implementation, override=True)
    return dpas.name


def _require_vector(call: ir.Call) -> None:
    if Dpas.of(call) is None:
        return
    analyzer = sym.Analyzer()
    for number, name in enumerate(("rows", "columns", "sums")):
        own = call.args[1 + number * ROWS :][:ROWS]
        if not all(analyzer.can_prove_equal(value.indices[0], own[0].indices[0] + n) for n, value in enumerate(own)):
            raise Error(f"the {name} of a dpas are shared between lanes; each lane must read only its own")


def VerifyOperands() -> tvm.transform.Pass:
    """The wrapper takes each operand by its first element's address, so those must have ended up side by side."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        skip = tirx.BufferStore, lambda _: tvm_ffi.WalkResult.SKIP
        tvm_ffi.structural_walk(func.body, [(ir.Call, _require_vector), skip], order="pre")
        return func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.VerifyOperands")
