"""Checked mode: a kernel tests, as it runs, the rules that a GPU holds it to and a CPU may forgive.

Each work-item remembers its first fault as a number and goes on without the faulty access. At its end it leaves that
number in an extra argument, for the host to look up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..target import family_of
from . import intrinsics
from .dpas import Dpas
from .intrinsics import Block2dRead, BlockAccess
from .lanes import is_call, lanes_of

_PARTIAL = "is not reached by the full sub-group"
_BLOCK_FAULTS = (_PARTIAL, "has pointers that differ between lanes", "is misaligned", "is out of bounds")
_LANE_FAULTS = (_PARTIAL, "names a lane that does not exist", "names lanes that differ")
_RECTANGLE_FAULTS = (
    _PARTIAL,
    "has arguments that differ between lanes",
    "is misaligned",
    "has a surface of an unlawful size",
    "is out of bounds",
)

_NOTE = """\
int ti_note(int* fault, int code, int holds) {
  *fault = *fault == 0 && !holds ? code : *fault;
  return holds;
}
#define ti_report(faults, fault) if (fault) atomic_cmpxchg(faults, 0, fault)"""
_INDEX = """\
long ti_index(int* fault, int code, long index, long low, long high) {
  return ti_note(fault, code, (low <= index) & (index <= high)) ? index : low;
}"""
# Codes count up from `code` in the order of _BLOCK_FAULTS and _LANE_FAULTS.
_SUB_GROUP = """\
int ti_full(int* fault, int code) {{
  return ti_note(fault, code, sub_group_reduce_add(1) == {lanes});
}}
int ti_engine(int* fault, int code, int lanes) {{
  return ti_note(fault, code, sub_group_reduce_add(1) == lanes && get_max_sub_group_size() == lanes);
}}
int ti_block(int* fault, int code, __global const void* start, long offset, long high, int alignment) {{
  int holds = ti_full(fault, code);
  holds &= ti_note(fault, code + 1, sub_group_all(offset == sub_group_broadcast(offset, 0)) != 0);
  holds &= ti_note(fault, code + 2, (((size_t)start + offset) & (alignment - 1)) == 0);
  return holds & ti_note(fault, code + 3, (0 <= offset) & (offset <= high));
}}
int ti_owner(int* fault, int code, int lane, int uniform) {{
  int holds = ti_full(fault, code);
  holds &= ti_note(fault, code + 1, sub_group_all((0 <= lane) & (lane < {lanes})) != 0);
  holds &= ti_note(fault, code + 2, !uniform | (sub_group_all(lane == sub_group_broadcast(lane, 0)) != 0));
  return holds ? lane : 0;
}}"""
_READ_2D = """\
#define ti_same(value) (sub_group_all((value) == sub_group_broadcast(value, 0)) != 0)
int ti_surface(int* fault, int code, __global const void* start, long offset, int width, int height, int pitch,
    int x, int y, int columns, int rows, long size) {
  int holds = ti_note(fault, code, sub_group_reduce_add(1) == 16);
  holds &= ti_note(fault, code + 1,
    ti_same(offset) & ti_same(width) & ti_same(height) & ti_same(pitch) & ti_same(x) & ti_same(y));
  holds &= ti_note(fault, code + 2, (((size_t)start + offset) & 63) == 0 && ((x | width) & 3) == 0 && pitch % 16 == 0);
  holds &= ti_note(fault, code + 3, 64 <= width && width <= min(pitch, 1 << 24) && 0 < height && height <= 1 << 24);
  holds &= ti_note(fault, code + 3, pitch < 1 << 24);
  long left = max(x, 0), right = min(x + columns, width), top = max(y, 0), bottom = min(y + rows, height);
  int inside = 0 <= offset + top * pitch + left && offset + (bottom - 1) * pitch + right <= size;
  return holds & ti_note(fault, code + 4, left >= right || top >= bottom || inside);
}"""
_IF = "#define ti_if(holds, action) if (holds) action"


def _bytes(dtype: Any) -> int:
    return int(math.ceil(dtype.bits / 8) * dtype.lanes)


def _variable(expr: ir.Expr) -> tirx.Var | None:
    """The buffer or pointer that an expression is about."""
    found: list[tirx.Var] = []
    tvm_ffi.structural_walk(expr, [(ir.TensorLoad, lambda load: found.append(load.source)), (tirx.Var, found.append)])
    return found[-1] if found else None


class _Checker:
    def __init__(self, sizes: dict[tirx.Var, Any], lanes: int) -> None:
        self.lanes = lanes
        self.sub_group = _SUB_GROUP.format(lanes=lanes)
        self.sizes = sizes
        self.fault = tirx.decl_buffer((1,), "int32", "fault", scope="local")
        self.causes: list[str] = []
        self.helpers = {_NOTE: None}
        self.known_full = False
        """Whether the straight run of code in hand has tested for a full sub-group."""
        self.in_arm = False
        """Whether the expression in hand may be evaluated by only some of the lanes that reach its statement."""

    def _test(self, helper: str, name: str, dtype: str, causes: Sequence[str], *args: Any) -> ir.Expr:
        if causes[0] not in self.causes:
            self.causes += causes
        self.helpers[helper] = None
        return tirx.call_extern(dtype, name, self.fault.data, self.causes.index(causes[0]) + 1, *args)

    def rewrite(self, body: tirx.Stmt) -> tirx.Stmt:
        return tvm_ffi.structural_mutate(
            body,
            [
                ((tirx.DeclBuffer, tirx.AllocBuffer), self._declare),
                (ir.TensorLoad, self._load),
                (tirx.BufferStore, self._store),
                (ir.Call, self._call),
                (tirx.IfThenElse, self._branch),
                ((tirx.For, tirx.While, tirx.Select, tirx.And, tirx.Or), self._apart),
            ],
        )

    def _declare(self, node: Any, _mutator: Any) -> tirx.Stmt:
        if isinstance(node, tirx.AllocBuffer):
            self.sizes[node.buffer] = math.prod(map(int, node.buffer.shape)) * _bytes(node.buffer.dtype)
        elif (owner := _variable(node.data)) in self.sizes:
            self.sizes[node.buffer] = self.sizes[owner]
        return node

    def _apart(self, node: Any, mutator: Any) -> Any:
        """Fewer lanes may be active inside a node than around it, and in one of its arms than in another."""
        before, self.known_full = self.known_full, False
        outside, self.in_arm = self.in_arm, not isinstance(node, tirx.Stmt)
        result = mutator.default_mutate(node)
        self.known_full, self.in_arm = before, outside
        return result

    def _branch(self, node: tirx.IfThenElse, mutator: Any) -> tirx.Stmt:
        condition, before, arms = mutator.mutate(node.condition), self.known_full, []
        for arm in (node.then_case, node.else_case):
            self.known_full = False
            arms.append(None if arm is None else mutator.mutate(arm))
        self.known_full = before
        return tirx.IfThenElse(condition, *arms)

    def _index(self, buffer: tirx.Var, index: ir.Expr, action: str) -> ir.Expr:
        """The index, or a safe one where it is out of bounds."""
        ramp = isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm)
        if buffer not in self.sizes or not (ramp or index.ty.dtype.lanes == 1):
            return index
        first, reach = (index.base, int(index.stride) * (int(index.lanes) - 1)) if ramp else (index, 0)
        low, high = max(-reach, 0), self.sizes[buffer] // _bytes(buffer.dtype) - 1 - max(reach, 0)
        if isinstance(first, tirx.IntImm) and isinstance(high, int) and low <= first.value <= high:
            return index
        cause = f"a {action} of {buffer.name} is out of bounds"
        first = self._test(_INDEX, "ti_index", "int64", [cause], first, low, high).astype(first.ty.dtype)
        return tirx.Ramp(first, index.stride, index.lanes) if ramp else first

    def _load(self, node: ir.TensorLoad, mutator: Any) -> ir.Expr:
        node = mutator.default_mutate(node)
        return tirx.BufferLoad(node.source, [self._index(node.source, node.indices[0], "read")])

    def _store(self, node: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
        node = mutator.default_mutate(node)
        return tirx.BufferStore(node.buffer, node.value, [self._index(node.buffer, node.indices[0], "write")])

    def _call(self, node: ir.Call, mutator: Any) -> ir.Expr:
        if is_call(node, "if_then_else"):
            return self._apart(node, mutator)
        node = mutator.default_mutate(node)
        if access := BlockAccess.of(node):
            return self._block(access, node)
        if read_2d := Block2dRead.of(node):
            return self._block_2d(read_2d, node)
        if (dpas := Dpas.of(node)) and not self.known_full:
            self.known_full = dpas.lanes == self.lanes
            self.helpers[_IF] = None
            holds = self._test(self.sub_group, "ti_engine", "int32", [f"a dpas {_PARTIAL} of its size"], dpas.lanes)
            return tirx.call_extern("void", "ti_if", holds, node)
        if is_call(node, "call_extern") and node.args[0].value in (intrinsics.BROADCAST, intrinsics.SHUFFLE):
            return self._from_lane(node)
        return node

    def _block(self, access: BlockAccess, call: ir.Call) -> ir.Expr:
        data, base = call.args[1], call.args[2]
        buffer, size = _variable(data), intrinsics.ELEMENTS[access.dtype].size
        assert buffer is not None
        causes = [f"a block {access.action} of {buffer.name} {fault}" for fault in _BLOCK_FAULTS]
        high = self.sizes[buffer] - access.width * self.lanes * size
        alignment = intrinsics.READ_ALIGNMENT if access.action == "read" else intrinsics.WRITE_ALIGNMENT
        holds = self._test(
            self.sub_group, "ti_block", "int32", causes, data, base.astype("int64") * size, high, alignment
        )
        if access.action == "write":
            self.helpers[_IF] = None
            return tirx.call_extern("void", "ti_if", holds, call)
        zero = tirx.const(0, access.dtype)
        return tirx.if_then_else(holds != 0, call, zero if access.width == 1 else tirx.Broadcast(zero, access.width))

    def _block_2d(self, access: Block2dRead, call: ir.Call) -> ir.Expr:
        _, data, base, width, height, pitch, x, y, _ = call.args
        buffer = _variable(data)
        assert buffer is not None
        causes = [f"a 2-D block read of {buffer.name} {fault}" for fault in _RECTANGLE_FAULTS]
        surface = data, base.astype("int64") * access.size, width, height, pitch
        read = x * access.size, y, access.blocks * access.COLUMNS * access.size, access.rows
        self.helpers[_IF] = None
        holds = self._test(_READ_2D, "ti_surface", "int32", causes, *surface, *read, self.sizes[buffer])
        return tirx.call_extern("void", "ti_if", holds, call)

    def _from_lane(self, call: ir.Call) -> ir.Expr:
        name, value, lane = call.args
        uniform = name.value == intrinsics.BROADCAST
        # A test at each of a tile's hundreds of broadcasts would take minutes to build, and would find no more.
        if self.known_full and isinstance(lane, tirx.IntImm) and 0 <= lane.value < self.lanes:
            return call
        self.known_full = not self.in_arm
        buffer = _variable(value.source if isinstance(value, ir.TensorLoad) else value)
        what = f"a {'broadcast' if uniform else 'shuffle'} of {'a value' if buffer is None else buffer.name}"
        causes = [f"{what} {fault}" for fault in _LANE_FAULTS]
        lane = self._test(self.sub_group, "ti_owner", "int32", causes, lane, int(uniform))
        return tirx.call_extern(str(call.ty.dtype), name.value, value, lane)


def add_checks(kernel: tirx.PrimFunc, sizes: Mapping[tirx.Var, Any]) -> tuple[tirx.PrimFunc, tuple[str, ...]]:
    """The kernel with its checks and one more argument, an int32; and the fault that each value from 1 stands for.

    `sizes` are the bytes behind the kernel's buffers: numbers, or int64 expressions.
    """
    family = family_of(kernel.attrs["target"])
    lanes = lanes_of(kernel.body, family)
    checker = _Checker(dict(sizes), lanes.size if lanes else max(family.lanes))
    faults = tirx.Var("faults", ir.PointerType(ir.PrimType("int32"), "global"))
    checked = checker.rewrite(kernel.body)
    start = tirx.AllocBuffer(checker.fault), tirx.BufferStore(checker.fault, tirx.const(0, "int32"), [0])
    end = tirx.Evaluate(tirx.call_extern("void", "ti_report", faults, tirx.BufferLoad(checker.fault, [0])))
    helpers = ir.StringImm("\n".join([*checker.helpers, ""]))
    body = tirx.AttrStmt(0, "pragma_import_c", helpers, tirx.SeqStmt([*start, checked, end]))
    return tirx.PrimFunc([*kernel.params, faults], body, kernel.ret_type, kernel.attrs), tuple(checker.causes)
