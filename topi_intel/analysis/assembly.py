"""Counts in the assembly that iga64 prints."""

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
_BLOCK_READ = re.compile(r"(?<!scratch )block read|load\.ugm\.d\d+(?:x\d+)?t\b", re.IGNORECASE)
# From Xe-HPG on, a kernel starts by reading its own arguments in the same way, from these two surfaces.
_ARGUMENTS = re.compile(r"bti\[255\]|0x[0-9A-F]{6}FD\b")


@dataclass(frozen=True)
class Counts:
    """Instructions as they stand in the code, not weighted by how often they run."""

    instructions: int
    block_reads: int
    loop_instructions: int
    """Of the main loop, which is the one that directly holds the most float multiply-adds. Where most are in no
    loop, the whole kernel takes its place."""
    loop_multiply_adds: int

    @property
    def multiply_add_share(self) -> float:
        """Float multiply-adds' and int8 dot products' share of the main loop's instructions."""
        return self.loop_multiply_adds / max(self.loop_instructions, 1)


def count(assembly: str) -> Counts:
    """The counts of one kernel."""
    labels: dict[str, int] = {}
    loops: list[range] = []
    multiply_adds: list[int] = []
    position = block_reads = 0
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = position
        elif (found := _INSTRUCTION.match(line)) and found[1] != "illegal":
            opcode, operands = found[1].partition(".")[0], found[2]
            if opcode == "dp4a" or (opcode == "mad" and _FLOAT_RESULT.match(operands)):
                multiply_adds.append(position)
            elif opcode.startswith("send") and _BLOCK_READ.search(operands) and not _ARGUMENTS.search(operands):
                block_reads += 1
            elif opcode in _BRANCHES:
                # Only labels that came earlier are known yet, so these are the jumps back.
                targets = re.findall(r"\bL\d+\b", operands)
                loops += [range(labels[target], position + 1) for target in targets if target in labels]
            position += 1

    whole = range(position)
    homes = collections.Counter(min((r for r in (*loops, whole) if at in r), key=len) for at in multiply_adds)
    main = max(homes, key=homes.__getitem__, default=whole)
    return Counts(position, block_reads, len(main), sum(at in main for at in multiply_adds))
