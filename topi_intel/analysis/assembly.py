"""Counts in the assembly that Intel's disassembler prints."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass

_LABEL = re.compile(r"(L\d+):")
_INSTRUCTION = re.compile(r"(?:\([^)]*\))?\s*([a-z][\w.]*)(.*)")
_BRANCHES = ("while", "goto", "jmpi")
# The execution size, perhaps a flag modifier, and a destination of type float or half.
_FLOAT_RESULT = re.compile(r"\s*\(\d+\|M\d+\)\s+(?:\(\w+\)f\d\.\d\s+)?\S+:h?f\s")
# iga64 describes each message in a comment. From Xe-HPG on, a block read is a transposed load, such as `d32x64t`.
_BLOCK_READ = re.compile(r"(?<!scratch )block read|load\.ugm\.d\d+(?:x\d+)?t\b|load_block2d", re.IGNORECASE)
# From Xe-HPG on, a kernel starts by reading its own arguments in the same way, from these two surfaces.
_ARGUMENTS = re.compile(r"bti\[255\]|0x[0-9A-F]{6}FD\b")
# On Xe-HPG the compiler starts each chain with a dpas that multiplies its own destination, and drops the result.
_DUMMY = re.compile(r"(r\d+):\w+\s+null:\w+\s+\1:")


@dataclass(frozen=True)
class Counts:
    """Instructions as they stand in the code, not weighted by how often they run."""

    instructions: int
    block_reads: int
    loop_instructions: int
    """Of the main loop, which is the one that directly holds the most `dpas`, or failing those, the most multiply-adds.
    Where most are in no loop, it is the stretch from the first `dpas` to the last, or else the whole kernel."""
    loop_multiply_adds: int
    loop_dpas: int = 0
    loop_others: int = 0
    """Beside `dpas`: messages to memory too, but not `sync`, which only names what the next instruction waits for."""

    @property
    def multiply_add_share(self) -> float:
        """Float multiply-adds' and int8 dot products' share of the main loop's instructions."""
        return self.loop_multiply_adds / max(self.loop_instructions, 1)


def count(assembly: str) -> Counts:
    """The counts of one kernel."""
    labels: dict[str, int] = {}
    loops: list[range] = []
    multiply_adds: list[int] = []
    products: list[int] = []
    others: list[int] = []
    position = block_reads = 0
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = position
        elif (found := _INSTRUCTION.match(line)) and found[1] != "illegal":
            opcode, operands = found[1].partition(".")[0], found[2]
            if opcode not in ("dpas", "sync"):
                others.append(position)
            if opcode == "dpas" and not _DUMMY.search(operands):
                products.append(position)
            elif opcode == "dp4a" or (opcode == "mad" and _FLOAT_RESULT.match(operands)):
                multiply_adds.append(position)
            elif opcode.startswith("send") and _BLOCK_READ.search(operands) and not _ARGUMENTS.search(operands):
                block_reads += 1
            elif opcode in _BRANCHES:
                # Only labels that came earlier are known yet, so these are the jumps back.
                targets = re.findall(r"\bL\d+\b", operands)
                loops += [range(labels[target], position + 1) for target in targets if target in labels]
            position += 1

    whole = range(products[0], products[-1] + 1) if products else range(position)
    homes = collections.Counter(
        min((r for r in loops if at in r), key=len, default=whole) for at in products or multiply_adds
    )
    main = max(homes, key=homes.__getitem__, default=whole)
    inside = (
        sum(at in main for at in positions) for positions in (multiply_adds, products, others if products else [])
    )
    return Counts(position, block_reads, len(main), *inside)
