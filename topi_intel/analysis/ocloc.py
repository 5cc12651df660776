"""Runs Intel's offline GPU compiler and its disassembler, which need no GPU."""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..errors import Error

_PACKAGES = {"ocloc": "intel-opencl-icd", "iga64": "libigc-tools"}
_KNOWN = "inspect is known to work with Debian 12's intel-opencl-icd 22.43 and libigc-tools 1.0.12504"
_SECONDS = 600

# Patch tokens of the binary, and the 32-bit field of each that is wanted (patch_list.h in Intel's compiler).
_SIMD_WIDTH = (23, 3)
_SCRATCH_BYTES = ((18, 1), (55, 1), (38, 3))


@dataclass(frozen=True)
class Chip:
    """A GPU as the two tools name it."""

    device: str
    platform: str


@dataclass(frozen=True)
class Binary:
    """A compiled kernel."""

    simd: int
    spilled: bool
    """Whether it warned of a spill or took scratch memory. Of a small spill, it often gives no warning."""
    scratch: int
    """Bytes of memory that a thread gets for what does not stay in registers: spills and indexed private arrays."""
    assembly: str


def require(*tools: str) -> None:
    """Raise unless the tools are installed."""
    if missing := [tool for tool in tools if shutil.which(tool) is None]:
        raise Error(
            f"Intel's {' and '.join(missing)} cannot be found on the PATH; on Debian or Ubuntu, run "
            f"`apt-get install {' '.join(_PACKAGES[tool] for tool in missing)}`"
        )


def _run(folder: str, *command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"{command[0]} did not run: {error}; {_KNOWN}") from error


def _build(folder: str, source: str, chip: Chip) -> bool:
    """Leave the binary in the folder as `kernel`, and say whether the compiler warns of a spill."""
    Path(folder, "kernel.cl").write_text(source, encoding="utf-8")
    naming = "-output", "kernel", "-output_no_suffix"
    result = _run(folder, "ocloc", "compile", "-file", "kernel.cl", "-device", chip.device, *naming)
    log = (result.stdout + result.stderr).strip()
    if result.returncode:
        raise Error(f"ocloc cannot compile a kernel for {chip.device}; {_KNOWN}. It said:\n{log[:2000]}")
    return "spilled" in log


def _field(tokens: str, token: int, index: int) -> int:
    found = re.search(rf"Token {token}\s+4 Size \d+\s+Hex((?: [0-9a-f]+)+)", tokens)
    content = bytes(int(byte, 16) for byte in found[1].split()) if found else b""
    return int.from_bytes(content[4 * index : 4 * index + 4], "little")


def _scratch(tokens: str) -> int:
    return sum(_field(tokens, *place) for place in _SCRATCH_BYTES)


def _unpack(folder: str, chip: Chip) -> str:
    """Leave the binary's parts in the folder. Returns its patch tokens, which a newer format lacks."""
    _run(folder, "ocloc", "disasm", "-file", "kernel", "-device", chip.device, "-dump", "parts")
    tokens = Path(folder, "parts", "PTM.txt")
    return tokens.read_text(errors="replace") if tokens.exists() else ""


@functools.lru_cache(maxsize=1024)
def spilled(source: str, chip: Chip) -> bool:
    """As `Binary.spilled`. With a newer binary format, only the compiler's warning is known."""
    with tempfile.TemporaryDirectory() as folder:
        return _build(folder, source, chip) or _scratch(_unpack(folder, chip)) > 0


@functools.lru_cache(maxsize=256)
def binary(source: str, chip: Chip) -> Binary:
    """Compile one kernel, with no build options, and disassemble it."""
    with tempfile.TemporaryDirectory() as folder:
        warned, tokens = _build(folder, source, chip), _unpack(folder, chip)
        heaps = list(Path(folder, "parts").glob("*KernelHeap.dat"))
        if len(heaps) != 1 or not tokens:
            raise Error(f"this ocloc writes a binary format that inspect cannot read, as newer ones do; {_KNOWN}")
        result = _run(folder, "iga64", "-d", f"-p={chip.platform}", str(heaps[0]))
        if result.returncode or not result.stdout:
            raise Error(f"iga64 cannot read code for {chip.device}; {_KNOWN}. It said:\n{result.stderr[:2000]}")
    return Binary(_field(tokens, *_SIMD_WIDTH), warned or _scratch(tokens) > 0, _scratch(tokens), result.stdout)
