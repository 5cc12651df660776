"""One hardware thread's way through a kernel, with a core to itself: what it issues, moves and waits for.

Instructions issue in order, and wait as their scoreboard marks say. An `if` on unknown data takes its longer arm.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from ..ocloc import Binary
from .instructions import FILES, Instruction, Message, Operand, operand, parse
from .registers import Registers

CACHE_LINE = 64
MOST_STEPS = 600_000

# Latencies in clocks, as the compiler's own scheduler takes them (visa/LocalScheduler/LatencyTable.h in IGC).
_ALU, _ACCUMULATOR, _MATH, _BRANCH, _DPAS = 10, 6, 21, 23, 33
_SEND, _LOCAL_MEMORY, _L1, _L2 = 8, 28, 45, 200
_LONG_WAIT = 100
"""Clocks from which a stall is a trip to L2 or memory."""
_MOST_UNKNOWN_TURNS = 64
_BUFFER_BITS = 36
"""Argument n gets the address (n + 1) << 36, so that an address tells its buffer."""


@dataclass(frozen=True)
class Dispatch:
    """What a thread of the first work-group starts with."""

    binary: Binary
    register_bytes: int
    scalars: Sequence[int | None]
    """For each of the kernel's arguments; None for a buffer."""
    local_size: Sequence[int]
    cold: Collection[int]
    """The arguments that come from memory. The others are in L2."""
    memory_clocks: int


@dataclass
class Trace:
    """What a thread did."""

    clocks: int = 0
    instructions: int = 0
    waits: int = 0
    """Trips to L2 or memory that follow one another."""
    loaded: int = 0
    stored: int = 0
    busy: collections.Counter[str] = field(default_factory=collections.Counter)
    """Clocks for each pipe."""
    lines: set[Hashable] = field(default_factory=set)
    """The cache lines that it read: by number, or by a name of their own where the address is unknown."""
    guessed: bool = False
    """Whether a loop's trip count depends on the data, or the thread was cut short."""


def trace(dispatch: Dispatch, sub_group: int = 0, steps: int = MOST_STEPS) -> Trace:
    """Follow one of the work-group's threads, for at most so many instructions."""
    return _Thread(dispatch, sub_group).run(steps)


class _Thread:
    def __init__(self, dispatch: Dispatch, sub_group: int) -> None:
        self._dispatch, self._width, self._sub_group = dispatch, dispatch.register_bytes, sub_group
        self._code = parse(dispatch.binary.assembly, self._width)
        self._registers, self._trace, self._now = Registers(self._width), Trace(), 0
        self._completions = {pipe: collections.deque([0] * 7, 7) for pipe in "FIM"}
        self._pipe_free: dict[str, int] = collections.defaultdict(int)
        self._tokens: dict[tuple[int, str], int] = collections.defaultdict(int)
        self._arrivals: dict[int, int] = {}
        self._unknown_branches: collections.Counter[int] = collections.Counter()

    def run(self, steps: int) -> Trace:
        code, position, result = self._code.instructions, 0, self._trace
        while position < len(code) and result.instructions < steps:
            if position == self._code.entry and result.instructions <= position:
                self._start()
            instruction, in_body = code[position], position >= self._code.entry
            position += 1
            self._wait(instruction)
            if instruction.unit == "sync":
                continue
            if instruction.message:
                if instruction.message.text.startswith("end of thread"):
                    break
                self._send(instruction, instruction.message, in_body)
            elif instruction.label:
                position = self._branch(instruction, self._code.labels[instruction.label], position)
            else:
                self._compute(instruction)
            self._now += 1
            result.instructions += 1
        result.clocks, result.guessed = self._now, result.guessed or result.instructions >= steps
        return result

    def _start(self) -> None:
        """Leave the registers as the prologue does: r0 and its copy, the local ids, and then the arguments."""
        layout, width, write = self._dispatch.binary.payload, self._width, self._registers.write
        assert layout is not None
        id_registers = -(-layout.local_id_bytes // width)
        for offset in range(0, (1 + id_registers) * width, 4):
            write(offset, "ud", 0)
        for instruction in self._code.instructions[: self._code.entry]:
            if instruction.opcode == "mov" and instruction.operands[1].offset == 0:
                self._registers.execute(instruction)

        item, axis_bytes = self._sub_group * self._dispatch.binary.simd, max(width, 2 * self._dispatch.binary.simd)
        for offset, extent in zip(range(0, layout.local_id_bytes, axis_bytes), self._dispatch.local_size, strict=False):
            item, local_id = divmod(item, extent)
            write(width + offset, "uw", local_id)

        inline = layout.inline_bytes or width
        for argument in layout.arguments:
            # The inline part has a register to itself, however short it is.
            offset = (1 + id_registers) * width + argument.offset + (width - inline) * (argument.offset >= inline)
            if argument.arg_type == "arg_byvalue":
                write(offset, "d", self._dispatch.scalars[argument.arg_index])
            elif argument.arg_type in ("arg_bypointer", "buffer_address") and argument.size == 8:
                write(offset, "uq", argument.arg_index + 1 << _BUFFER_BITS)
            elif argument.arg_type == "arg_bypointer":  # A surface, which addresses of 32 bits count from.
                write(offset, "ud", argument.arg_index + 1)
            elif argument.arg_type in ("buffer_offset", "global_id_offset"):
                for word in range(0, argument.size, 4):
                    write(offset + word, "ud", 0)
            elif argument.arg_type in ("local_size", "enqueued_local_size"):
                for axis, extent in enumerate([*self._dispatch.local_size, 1, 1][: argument.size // 4]):
                    write(offset + 4 * axis, "ud", extent)

    def _wait(self, instruction: Instruction) -> None:
        for pipe, distance in instruction.distances:
            self._now = max(self._now, self._completions[pipe][-distance])
        if instruction.awaited:
            ready = max(self._tokens[each] for each in instruction.awaited)
            self._trace.waits += ready - self._now > _LONG_WAIT
            self._now = max(self._now, ready)

    def _hold_token(self, instruction: Instruction, read: int, done: int) -> None:
        if instruction.token is not None:
            self._tokens[instruction.token, "src"] = self._now + read
            self._tokens[instruction.token, "dst"] = self._now + done

    def _compute(self, instruction: Instruction) -> None:
        pipe, operands = instruction.unit, instruction.operands
        self._now = max(self._now, self._pipe_free[pipe])
        if pipe == "dpas":
            clocks = max(8, 2 * int(instruction.opcode[-1]))  # Two for each row, as in `dpas.8x8`.
            self._hold_token(instruction, clocks, _DPAS)
        else:
            widest = max((each.size for each in operands), default=4)
            clocks = max(1, instruction.lanes * widest // self._width) * (4 if pipe == "M" else 1)
            accumulates = bool(operands) and FILES["acc"] <= (operands[0].offset or 0) // self._width < FILES["f"]
            latency = _MATH if pipe == "M" else _ACCUMULATOR if accumulates else _ALU
            self._completions[pipe].append(self._now + latency)
            self._hold_token(instruction, 0, latency)
            self._registers.execute(instruction)
        self._pipe_free[pipe] = self._now + clocks
        self._trace.busy["I" if pipe == "M" else pipe] += clocks  # Math issues through the integers' port.

    def _branch(self, instruction: Instruction, target: int, following: int) -> int:
        if instruction.opcode in ("join", "endif"):
            return following
        enabled = self._registers.enabled(instruction)
        if enabled is None and target < following:
            taken, self._trace.guessed = False, True
        elif enabled is None:
            last = self._code.instructions[
                target - 1
            ]  # A jump here ends the first arm of an `if`, and skips the other.
            end = self._code.labels[last.label] if last.label and not last.predicate else target
            longer = end - target > target - following
            # The other way may be a loop's only exit, so it is taken in the end.
            self._unknown_branches[following] += 1
            gives_up = self._unknown_branches[following] > _MOST_UNKNOWN_TURNS
            taken, self._trace.guessed = longer != gives_up, self._trace.guessed or gives_up
        else:
            taken = enabled != (instruction.opcode == "if")
        self._now += _BRANCH * taken
        return target if taken else following

    def _send(self, instruction: Instruction, message: Message, in_body: bool) -> None:
        latency = _LOCAL_MEMORY
        if in_body and "slm" not in instruction.opcode:
            if message.text.startswith("load"):
                latency = self._load(instruction, message)
            elif message.text.startswith("store"):
                self._trace.stored += message.nbytes
        if message.returned and (destination := instruction.operands[0].offset) is not None:
            self._registers.forget(destination, message.nbytes)
        self._hold_token(instruction, _SEND + message.sent, latency)

    def _load(self, instruction: Instruction, message: Message) -> int:
        """Clocks until the data is there. A load that returns nothing is a prefetch."""
        lines, result = self._lines(instruction, message), self._trace
        for line in lines or ():
            cold = (line * CACHE_LINE >> _BUFFER_BITS) - 1 in self._dispatch.cold
            self._arrivals.setdefault(line, self._now + (self._dispatch.memory_clocks if cold else _L2))
        if not message.returned:
            return _LOCAL_MEMORY
        result.loaded += message.nbytes
        if lines is None:
            in_l1 = ".cc" in message.text  # Constant memory: the table of a built-in function.
            unknown = range(0, 0 if in_l1 else message.nbytes, CACHE_LINE)
            result.lines.update((self._sub_group, self._now, offset) for offset in unknown)
        else:
            in_l1 = lines <= result.lines
            result.lines |= lines
        arrivals = (self._arrivals[line] - self._now for line in lines or ())
        return max([_L1 if in_l1 else _L2, *arrivals]) + message.returned

    def _lines(self, instruction: Instruction, message: Message) -> set[int] | None:
        """A gather's lanes are taken to read neighbours, and a prefetch's to be a line apart."""
        read, header = self._registers.read, instruction.operands[1].offset
        if header is None:
            return None
        start = read(Operand(header, "uq"))
        if named := re.search(r"bss\[(a0\.\d+)", message.text):
            surface, offset = read(operand(named[1], self._width)), read(Operand(header))
            start = None if surface is None or offset is None else (surface << _BUFFER_BITS) + offset
        if start is None:
            return None
        if "block2d" in message.text:
            fields = [read(Operand(header + 4 * word, "d")) for word in range(3, 8)]
            if None in fields:
                return None
            last_row, pitch, left, top, shape = fields  # The pitch, and each byte of the shape, is stored less one.
            columns, rows, blocks = ((shape >> shift & 255) + 1 for shift in (0, 8, 16))
            size = int(re.findall(r"\.d(\d+)", message.text)[0]) // 8
            inside = range(max(top, 0), min(top + rows, last_row + 1))
            starts, length = [start + row * (pitch + 1) + left * size for row in inside], columns * blocks * size
        else:
            displacement = re.search(r"A([+-]0x\w+)", message.text)
            starts = [start + (int(displacement[1], 16) if displacement else 0)]
            length = message.nbytes or instruction.lanes * CACHE_LINE
        return {line for at in starts for line in range(at // CACHE_LINE, math.ceil((at + length) / CACHE_LINE))}
