"""Calls to the sub-group intrinsics, and the OpenCL wrappers that stand behind them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import ir, tirx

from ..dtypes import BYTES, DTYPES, FLOATS
from .lanes import is_call

PREFIX = "ti_"
SYNC = PREFIX + "sync"
BROADCAST = "sub_group_broadcast"
SHUFFLE = "intel_sub_group_shuffle"

READ_ALIGNMENT = 4
WRITE_ALIGNMENT = 16
"""Bytes, for every element size (cl_intel_subgroups)."""


@dataclass(frozen=True)
class Element:
    """How a type travels through the block intrinsics, which move unsigned integers only."""

    name: str
    size: int
    carrier: str
    suffix: str
    extension: str


_CARRIERS = {
    4: ("uint", "", "cl_intel_subgroups"),
    2: ("ushort", "_us", "cl_intel_subgroups_short"),
    1: ("uchar", "_uc", "cl_intel_subgroups_char"),
}
ELEMENTS = {
    name: Element(DTYPES[name].storage, DTYPES[name].size, *_CARRIERS[DTYPES[name].size])
    for name in (*FLOATS, *BYTES, "int16", "int32", "uint32")
}


@dataclass(frozen=True)
class BlockAccess:
    """A block read or write: lane l moves elements `base + l + lanes * k`, for k below `width`."""

    action: str
    """`read` or `write`."""
    dtype: str
    width: int = 1

    @property
    def name(self) -> str:
        return f"{PREFIX}{self.action}_{self.dtype}_{self.width}"

    @staticmethod
    def of(node: Any) -> BlockAccess | None:
        """The access that a node calls, if it calls one. Its `args[1:]` are then those of `call`."""
        if not is_call(node, "call_extern"):
            return None
        name = node.args[0].value
        if not name.startswith((PREFIX + "read_", PREFIX + "write_")):
            return None
        action, dtype, width = name.removeprefix(PREFIX).split("_")
        return BlockAccess(action, dtype, int(width))

    def call(self, buffer: ir.Expr, base: ir.Expr, *values: ir.Expr) -> ir.Expr:
        """A call of the wrapper on a buffer's data. It counts as impure, so that no pass moves it under a branch."""
        vector = self.dtype if self.width == 1 else f"{self.dtype}x{self.width}"
        return tirx.call_extern(vector if self.action == "read" else "void", self.name, buffer, base, *values)

    def wrapper(self) -> str:
        """The wrapper's OpenCL."""
        element = ELEMENTS[self.dtype]
        count = str(self.width) if self.width > 1 else ""
        intrinsic = f"intel_sub_group_block_{self.action}{element.suffix}{count}"
        if self.action == "read":
            pointer = f"(__global const {element.carrier}*)((p) + (i))"
            return f"#define {self.name}(p, i) as_{element.name}{count}({intrinsic}({pointer}))"
        pointer = f"(__global {element.carrier}*)((p) + (i))"
        # TVM prints a vector literal in CUDA's syntax, so the wrapper takes scalars and builds it.
        values = ", ".join(f"v{index}" for index in range(self.width))
        vector = f"as_{element.carrier}{count}(({element.name}{count})({values}))"
        # Intel's CPU runtime does not take the short and char forms for sub-group calls. A kernel that has no other
        # such call and never asks for its lane is run for lane 0 alone.
        marker = "(void)get_sub_group_local_id(), " if element.size < 4 else ""
        return f"#define {self.name}(p, i, {values}) {marker}{intrinsic}({pointer}, {vector})"


_READ_2D = """\
#ifdef cl_intel_subgroup_2d_block_io
#define {name}(p, i, width, height, pitch, x, y, to) \\
  intel_sub_group_2d_block_read_{bits}b_{rows}r16x{blocks}c((__global void*)((p) + (i)), width, height, pitch, \\
    (int2)(x, y), ({carrier}*)(to))
#else
typedef {carrier} __attribute__((may_alias)) {name}_bits;
static inline void {name}_emulated(__global const char* base, int width, int height, int pitch, int x, int y,
    void* to) {{
  _Pragma("unroll 1") for (int n = 0; n < {rows} * {blocks}; n++) {{
    int row = y + n % {rows}, byte = (x + n / {rows} * 16 + (int)get_sub_group_local_id()) * {size};
    bool inside = 0 <= row && row < height && 0 <= byte && byte < width;
    (({name}_bits*)to)[n] = inside ? *(__global const {carrier}*)(base + (long)row * pitch + byte) : 0;
  }}
}}
#define {name}(p, i, ...) {name}_emulated((__global const char*)((p) + (i)), __VA_ARGS__)
#endif"""


@dataclass(frozen=True)
class Block2dRead:
    """A 2-D block read of blocks that lie side by side. Lane l gets column l of each row, one block after another."""

    size: int
    """Bytes of an element."""
    rows: int
    blocks: int = 1

    COLUMNS: ClassVar[int] = 16
    ALIGNMENT: ClassVar[int] = 64
    """Bytes that a surface starts on, and its least width."""
    LARGEST: ClassVar[int] = 1 << 24
    """A surface's most rows. Its pitch in bytes must stay below this: oneDNN reports that Xe2 and Xe3 fail at it."""

    @property
    def name(self) -> str:
        return f"{PREFIX}block2d_{self.size}_{self.rows}_{self.blocks}"

    @property
    def count(self) -> int:
        """Elements that a lane gets."""
        return self.rows * self.blocks

    @staticmethod
    def of(node: Any) -> Block2dRead | None:
        """The read that a node calls, if it calls one."""
        if not (is_call(node, "call_extern") and node.args[0].value.startswith(PREFIX + "block2d_")):
            return None
        return Block2dRead(*map(int, node.args[0].value.split("_")[-3:]))

    def call(self, buffer: ir.Expr, base: ir.Expr, *rest: Any) -> ir.Expr:
        """The rest: the surface's width in bytes, height, and pitch in bytes; x and y; and a private address."""
        return tirx.call_extern("void", self.name, buffer, base, *rest)

    def wrapper(self) -> str:
        """The builtin where the device has it, else the same from plain reads."""
        carrier = {2: "ushort", 4: "uint"}[self.size]
        return _READ_2D.format(name=self.name, bits=8 * self.size, carrier=carrier, **vars(self))


# The macro gives the kernel's arrays the alignment that the extension asks for, which TVM cannot print.
_LOCAL = """\
#define __local __local __attribute__((aligned(16)))
#ifdef cl_intel_subgroup_local_block_io
typedef {carrier}8 __attribute__((aligned({size}), may_alias)) {name}_t;
#define {name}(own, first) {builtin}
#else
#define {name}(own, first) do {{ int l = get_sub_group_local_id(); {plain} }} while (0)
#endif"""


@dataclass(frozen=True)
class LocalBlockAccess:
    """Eight values a lane between a private array and local memory, where they lie as in a `BlockAccess`."""

    action: str
    """`read` or `write`."""
    dtype: str
    lanes: int

    @property
    def name(self) -> str:
        return f"{PREFIX}local_{self.action}_{self.dtype}_{self.lanes}"

    @staticmethod
    def of(node: Any) -> LocalBlockAccess | None:
        """The access that a node calls, if it calls one."""
        if not (is_call(node, "call_extern") and node.args[0].value.startswith(PREFIX + "local_")):
            return None
        action, dtype, lanes = node.args[0].value.split("_")[-3:]
        return LocalBlockAccess(action, dtype, int(lanes))

    def call(self, own: ir.Expr, first: ir.Expr) -> ir.Expr:
        """On the first element of each array. All lanes must give the same `first`, on a multiple of 16 bytes."""
        return tirx.call_extern("void", self.name, own, first)

    def wrapper(self) -> str:
        """One message where the device has the extension, else plain accesses."""
        element, vector = ELEMENTS[self.dtype], f"*({self.name}_t*)&(own)"
        call = f"intel_sub_group_block_{self.action}{element.suffix}8((local {element.carrier}*)&(first)"
        pairs = [(f"(&(own))[{n}]", f"(&(first))[{n * self.lanes} + l]") for n in range(8)]
        reads = self.action == "read"
        plain = " ".join(f"{own} = {shared};" if reads else f"{shared} = {own};" for own, shared in pairs)
        builtin = f"{vector} = {call})" if reads else f"{call}, {vector})"
        return _LOCAL.format(name=self.name, carrier=element.carrier, size=element.size, builtin=builtin, plain=plain)


@dataclass(frozen=True)
class VectorStore:
    """A vector, stored whole into a private array, so that the compiler keeps it in neighbouring registers."""

    dtype: str
    width: int

    @staticmethod
    def of(node: Any) -> VectorStore | None:
        """The store that a node calls, if it calls one."""
        if not (is_call(node, "call_extern") and node.args[0].value.startswith(PREFIX + "keep_")):
            return None
        *_, dtype, width = node.args[0].value.split("_")
        return VectorStore(dtype, int(width))

    @property
    def name(self) -> str:
        return f"{PREFIX}keep_{self.dtype}_{self.width}"

    def call(self, first: ir.TensorLoad, value: ir.Expr) -> ir.Expr:
        return tirx.call_extern("void", self.name, first, value)

    def wrapper(self) -> str:
        """The wrapper's OpenCL."""
        element = ELEMENTS[self.dtype]
        vector = (
            f"typedef {element.name}{self.width} __attribute__((aligned({element.size}), may_alias)) {self.name}_t;"
        )
        return f"{vector}\n#define {self.name}(first, v) *({self.name}_t*)&first = v"


@dataclass(frozen=True)
class Blend:
    """A value where an integer mask is all ones, and a constant where it is zero."""

    dtype: str
    width: int = 1

    @staticmethod
    def of(node: Any) -> Blend | None:
        """The blend that a node calls, if it calls one."""
        if not (is_call(node, "call_extern") and node.args[0].value.startswith(PREFIX + "blend_")):
            return None
        *_, dtype, width = node.args[0].value.split("_")
        return Blend(dtype, int(width))

    @property
    def name(self) -> str:
        return f"{PREFIX}blend_{self.dtype}_{self.width}"

    def call(self, value: ir.Expr, fill: ir.Expr, mask: ir.Expr) -> ir.Expr:
        return tirx.call_extern(str(value.ty.dtype), self.name, value, fill, mask)

    def wrapper(self) -> str:
        """The wrapper's OpenCL."""
        element, count = ELEMENTS[self.dtype], str(self.width) if self.width > 1 else ""
        vector, bits = element.name + count, element.carrier + count
        mask = f"({element.carrier})(mask)"
        kept = f"(as_{bits}(v) & {mask}) | ({element.carrier})(as_{element.carrier}(({element.name})(fill)) & ~{mask})"
        return f"#define {self.name}(v, fill, mask) as_{vector}(({bits})({kept}))"


def from_lane(value: ir.Expr, owner: ir.Expr, uniform: bool) -> ir.Expr:
    """The value that lane `owner` holds. Only a uniform owner may use the broadcast, which is free on a GPU."""
    dtype = str(value.ty.dtype)
    name = BROADCAST if uniform else SHUFFLE
    if ELEMENTS[dtype].size == 1:
        return tirx.call_extern("int32", name, value.astype("int32"), owner).astype(dtype)
    return tirx.call_extern(dtype, name, value, owner)
