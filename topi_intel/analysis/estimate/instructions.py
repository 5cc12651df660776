"""The assembly of Xe-HPG and later GPUs, as Intel's disassembler prints it, parsed into instructions."""

from __future__ import annotations

import contextlib
import functools
import re
import struct
from dataclasses import dataclass

TYPES = {
    name: struct.Struct("<" + code)
    for name, code in dict(b="b", ub="B", w="h", uw="H", d="i", ud="I", q="q", uq="Q", f="f", hf="e", df="d").items()
}
FLOATS = ("f", "hf", "df")
FILES = {"r": 0, "acc": 256, "f": 272, "a": 278}
"""Each register file's first register, where all are numbered in one row."""
REGISTERS = 280

_LINE = re.compile(
    r"(?:\((?P<predicate>[^)]*)\))?\s*(?P<opcode>[a-z][\w.]*)\s*(?:\((?P<lanes>\d+)\|M(?P<first>\d+)\))?\s*"
    r"(?:\((?P<condition>\w\w)\)(?P<flag>f\d\.\d))?(?P<operands>[^{/]*)(?:\{(?P<marks>[^}]*)\})?\s*(?://(?P<note>.*))?"
)
_REGISTER = re.compile(
    r"(?:\(sat\))?(?P<modifier>[-~]?(?:\(abs\))?)(?P<file>r|acc|f|a)(?P<number>\d+)(?:\.(?P<element>\d+))?"
    r"(?:<(?P<stride>\d+)[\d;,]*>)?(?::(?P<type>[a-z]+)|:\d+)?"
)
_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Operand:
    """A register's region, or a literal. One with neither an offset nor a value is unknown."""

    offset: int | None
    """Of its first element, in bytes from the first register."""
    type: str = "ud"
    stride: int = 1
    modifier: str = ""
    value: float | None = None

    @property
    def size(self) -> int:
        """Bytes of one element. Those of bfloat16, and the packed types of `dpas`, count as two."""
        return TYPES[self.type].size if self.type in TYPES else 2


@dataclass(frozen=True, slots=True)
class Message:
    """What a `send` asks for."""

    text: str
    """The disassembler's description, such as `load.ugm.d32x32t.a64`."""
    sent: int
    """Registers of addresses and data."""
    returned: int
    nbytes: int
    """Of the data, either way; 0 for a prefetch that has an address in each lane."""


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str
    unit: str
    """`send`, `dpas`, `branch`, `sync`, or an arithmetic pipe: `F` for floats, `I` for integers or `M` for math."""
    lanes: int
    first_lane: int
    operands: tuple[Operand, ...]
    """The destination comes first."""
    predicate: Operand | None
    condition: str | None
    flag: Operand | None
    """Where the outcome of `condition` goes."""
    label: str | None
    """Where a branch goes."""
    token: int | None
    """The scoreboard token that it holds until it completes."""
    awaited: tuple[tuple[int, str], ...]
    """Tokens, each with `src` or `dst`: whether their holder must have read its sources, or written its result."""
    distances: tuple[tuple[str, int], ...]
    """Pipes, each with how many instructions back in it lies the one to wait for."""
    message: Message | None


@dataclass(frozen=True)
class Code:
    instructions: tuple[Instruction, ...]
    labels: dict[str, int]
    entry: int
    """The first instruction after the prologue, which fetches the kernel's arguments."""


def operand(text: str, register_bytes: int) -> Operand:
    if found := _REGISTER.fullmatch(text):
        kind = found["type"] or "ud"
        offset = (FILES[found["file"]] + int(found["number"])) * register_bytes
        offset += int(found["element"] or 0) * Operand(None, kind).size
        return Operand(offset, kind, int(found["stride"] or 1), found["modifier"])
    literal, _, kind = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if kind in ("v", "uv"):  # Eight values of four bits, the first lane's lowest.
            return Operand(None, "w", value=int(literal, 0) & 15)
        if kind not in FLOATS:
            return Operand(None, kind, 0, value=int(literal, 0))
        if not literal.startswith("0x"):
            return Operand(None, kind, 0, value=float(literal))
        return Operand(None, kind, 0, value=TYPES[kind].unpack(int(literal, 0).to_bytes(TYPES[kind].size, "little"))[0])
    return Operand(None, kind if kind in TYPES else "ud")


def _message(note: str, register_bytes: int) -> Message:
    lengths = re.search(r"wr:(\d+)h?\+(\w+)[\d.]*, rd:(\d+)", note)
    addresses, data, returned = (int(n) if n.isdigit() else 0 for n in (lengths.groups() if lengths else "000"))
    returned += returned == 31  # The field has five bits, and its greatest value stands for 32.
    block = re.search(r"\.d(\d+)x(\d+)t", note)
    nbytes = int(block[1]) // 8 * int(block[2]) if block else (returned or data) * register_bytes
    return Message(note.rpartition(";")[2].strip(), addresses + data, returned, nbytes)


def _instruction(line: re.Match[str], register_bytes: int) -> Instruction:
    opcode, marks, words = line["opcode"], line["marks"] or "", line["operands"].split()
    operands = tuple(operand(word, register_bytes) for word in words)
    labels = [word for word in words if re.fullmatch(r"L\d+", word)]
    unit = "branch" if labels else opcode.partition(".")[0]
    if unit not in ("branch", "send", "dpas", "sync"):
        unit = "M" if unit == "math" else "F" if operands and operands[0].type in FLOATS else "I"

    awaited = [(int(token), side) for token, side in re.findall(r"\$(\d+)\.(src|dst)", marks)]
    if side := {"sync.allrd": "src", "sync.allwr": "dst"}.get(opcode):
        awaited += [(int(token), side) for token in re.findall(r"\$(\d+)", line["operands"]) or range(_TOKENS)]
    token = re.search(r"\$(\d+)(?![\d.])", marks)
    if token and unit == "send":  # A token has one holder at a time.
        awaited.append((int(token[1]), "dst"))
    pipes = {"A": "FIM", "L": "I", "": unit if unit in "FIM" else "FIM"}
    distances = [(each, int(n)) for pipe, n in re.findall(r"([AFILM]?)@(\d)", marks) for each in pipes.get(pipe, pipe)]

    predicate = re.search(r"~?f\d\.\d", line["predicate"] or "")
    return Instruction(
        opcode=opcode,
        unit=unit,
        lanes=int(line["lanes"] or 1),
        first_lane=int(line["first"] or 0),
        operands=operands,
        predicate=operand(predicate[0] + ":uw", register_bytes) if predicate else None,
        condition=line["condition"],
        flag=operand(line["flag"] + ":uw", register_bytes) if line["flag"] else None,
        # `goto` and `break` name first where the other lanes resume, and last where their own lanes go.
        label=labels[-1 if opcode.startswith(("goto", "break")) else 0] if labels else None,
        token=int(token[1]) if token else None,
        awaited=tuple(awaited),
        distances=tuple(distances),
        message=_message(line["note"] or "", register_bytes) if unit == "send" else None,
    )


@functools.lru_cache(maxsize=8)
def parse(assembly: str, register_bytes: int) -> Code:
    """One kernel's code."""
    instructions: list[Instruction] = []
    labels, entry = {}, 0
    for text in map(str.strip, assembly.splitlines()):
        if label := re.match(r"(L\d+):", text):
            labels[label[1]] = len(instructions)
        elif (line := _LINE.match(text)) and line["opcode"] != "illegal":
            if not entry and "cr0.0<1>" in text:  # A kernel's body starts by setting the rounding mode.
                entry = len(instructions)
            instructions.append(_instruction(line, register_bytes))
    return Code(tuple(instructions), labels, entry)
