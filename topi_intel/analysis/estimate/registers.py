"""The values of a thread's first lane, as far as they follow from its ids and its kernel's arguments.

That is enough for loops' trip counts and messages' addresses. Whatever comes from memory is unknown.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .instructions import FLOATS, REGISTERS, TYPES, Instruction, Operand

_CONDITIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "mov": operator.pos,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "add": operator.add,
    "add3": lambda *terms: sum(terms),
    "mul": operator.mul,
    "macl": operator.mul,
    "mach": lambda left, right: left * right >> 32,
    "mad": lambda addend, left, right: addend + left * right,
    "shl": lambda value, bits: value << bits % 64,
    "asr": lambda value, bits: value >> bits % 64,
    "shr": lambda value, bits: (value & 0xFFFFFFFF if value < 0 else value) >> bits % 64,
    "math.inv": lambda value: 1 / value,  # The compiler divides integers by way of floats.
}
_PAYLOAD_LANES = 8
"""Lanes that a scalar is spread to. A message's header is built from so many."""


def _truth_table(table: int, inputs: Sequence[int]) -> int:
    """`bfn`: any bitwise function of three inputs."""
    result = 0
    for row in (row for row in range(8) if table >> row & 1):
        first, second, third = (value if row >> bit & 1 else ~value for bit, value in enumerate(inputs))
        result |= first & second & third
    return result


def _evaluate(instruction: Instruction, values: Sequence[Any]) -> Any:
    opcode = instruction.opcode
    try:
        if opcode in ("cmp", "sel"):
            holds = _CONDITIONS[instruction.condition or ""](*values)
            return -holds if opcode == "cmp" else values[0 if holds else 1]
        return _truth_table(int(opcode[4:], 16), values) if opcode.startswith("bfn.") else _OPERATIONS[opcode](*values)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None


class Registers:
    """The bytes of all register files, each known or not."""

    def __init__(self, register_bytes: int) -> None:
        self._bytes, self._known = (bytearray(REGISTERS * register_bytes) for _ in range(2))

    def read(self, source: Operand) -> Any:
        """The first element, or None."""
        start = source.offset
        if start is None or source.type not in TYPES:
            return source.value
        if not all(self._known[start : start + source.size]):
            return None
        (value,) = TYPES[source.type].unpack_from(self._bytes, start)
        if not source.modifier:
            return value
        value = abs(value) if "abs" in source.modifier else value
        return -value if source.modifier[0] == "-" else ~value if source.modifier[0] == "~" else value

    def write(self, offset: int, kind: str, value: Any) -> None:
        size = TYPES[kind].size
        try:
            data = TYPES[kind].pack(value) if kind in FLOATS else (int(value) % 256**size).to_bytes(size, "little")
        except (TypeError, ValueError, OverflowError, struct.error):
            self.forget(offset, size)
        else:
            self._bytes[offset : offset + size], self._known[offset : offset + size] = data, b"\1" * size

    def forget(self, offset: int, size: int) -> None:
        self._known[offset : offset + size] = bytes(size)

    def enabled(self, instruction: Instruction) -> bool | None:
        """Whether the first lane passes the predicate; None if that is unknown."""
        bits = self.read(instruction.predicate) if instruction.predicate else 1
        return None if bits is None else bool(bits & 1)

    def execute(self, instruction: Instruction) -> None:
        """Apply an arithmetic instruction."""
        if not instruction.operands:
            return
        destination, *sources = instruction.operands
        enabled, selects = self.enabled(instruction), instruction.opcode == "sel"
        if enabled is False and not selects:
            return
        values = [self.read(source) for source in sources]
        if selects and instruction.predicate:
            result = None if enabled is None else values[0 if enabled else 1]
        else:
            result = None if enabled is None or None in values else _evaluate(instruction, values)
        if instruction.flag and instruction.flag.offset and not selects and not instruction.first_lane:
            test = operator.ne if instruction.opcode == "cmp" else _CONDITIONS.get(instruction.condition or "")
            self.write(instruction.flag.offset, "uw", None if result is None or not test else -test(result, 0))
        self._store(instruction, destination, sources, result)

    def _store(self, instruction: Instruction, destination: Operand, sources: Sequence[Operand], result: Any) -> None:
        start, lanes = destination.offset, instruction.lanes
        if start is None or destination.type not in TYPES:
            return
        span = lanes * destination.size
        if _is_copy(instruction) and (origin := sources[0].offset) is not None:
            for array in (self._bytes, self._known):
                array[start : start + span] = array[origin : origin + span]
            return
        if destination.stride == 1:  # Under a stride, the gaps hold the other halves of 64-bit addresses.
            self.forget(start, span)
        uniform = result is not None and not any(source.stride for source in sources)
        for lane in range(min(lanes, _PAYLOAD_LANES) if uniform else 1):
            self.write(start + lane * destination.stride * destination.size, destination.type, result)


def _is_copy(instruction: Instruction) -> bool:
    """Whether it moves a run of bytes unchanged, as it does a whole header or r0."""
    if instruction.opcode != "mov" or instruction.predicate or instruction.lanes == 1:
        return False
    layouts = {(each.stride, each.size, each.type in FLOATS, each.modifier) for each in instruction.operands}
    return len(layouts) == 1 and instruction.operands[0].stride == 1
