"""Runs Intel's offline GPU compiler and its disassembler, which need no GPU.

Current releases have dropped Gen9, and old ones lack the later GPUs. So the PATH may hold several, and each GPU gets
the newest that knows it.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..errors import Error
from ..support.processes import cores

_INSTALL = "docs/gpus.md says how to get Intel's GPU compilers"
_SECONDS = 600
_MOST_AT_ONCE = 8
_log = logging.getLogger("topi_intel")

# Old releases write patch tokens. These are the token and the 32-bit field that are wanted (patch_list.h in IGC).
_SIMD_WIDTH = (23, 3)
_REGISTERS = (23, 20)
_SCRATCH_BYTES = ((18, 1), (55, 1), (38, 3))
_IGA_PLATFORMS = {"skl": "9", "tgllp": "12p1", "dg2-g10": "12p71", "pvc": "12p72"}


@dataclass(frozen=True)
class Compiler:
    """One `ocloc`, for one of the devices that it knows."""

    path: str
    version: tuple[int, ...]
    """Empty for an old release, which does not say."""
    device: str

    @property
    def name(self) -> str:
        return f"ocloc {'.'.join(map(str, self.version[:2]))}" if self.version else "an older ocloc"


class PayloadArgument(msgspec.Struct, frozen=True):
    """A value that a thread finds in its registers, in the compiler's words."""

    arg_type: str
    offset: int = 0
    size: int = 0
    arg_index: int = -1


@dataclass(frozen=True)
class Payload:
    """How a thread's first registers are laid out: r0, the local ids, and the arguments."""

    local_id_bytes: int
    inline_bytes: int
    """Of the arguments, which come with the dispatch. The kernel's prologue fetches the rest."""
    arguments: tuple[PayloadArgument, ...]


@dataclass(frozen=True)
class Binary:
    """A compiled kernel."""

    simd: int
    registers: int
    spilled: bool
    """Whether it warned of a spill or took scratch memory. Of a small spill, it often gives no warning."""
    scratch: int
    """Bytes of memory that a thread gets for what does not stay in registers: spills and indexed private arrays."""
    assembly: str
    """Empty where an old release has no `iga64` to go with it."""
    payload: Payload | None = None
    """None from an old release."""


class _Environment(msgspec.Struct):
    simd_size: int
    grf_count: int = 128
    spill_size: int = 0
    private_size: int = 0
    inline_data_payload_size: int = 0


class _Memory(msgspec.Struct):
    size: int = 0


class _Kernel(msgspec.Struct):
    execution_env: _Environment
    per_thread_memory_buffers: list[_Memory] = []
    payload_arguments: tuple[PayloadArgument, ...] = ()
    per_thread_payload_arguments: tuple[PayloadArgument, ...] = ()


class _ZeInfo(msgspec.Struct):
    """What current releases say about a binary."""

    kernels: list[_Kernel]


def _run(folder: str, *command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"{command[0]} did not run: {error}; {_INSTALL}") from error


def _on_path(tool: str, search_path: str) -> list[str]:
    paths = (shutil.which(tool, path=folder) for folder in search_path.split(os.pathsep))
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if path))


@functools.cache
def _compilers(search_path: str, device: str) -> list[Compiler]:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for path in _on_path("ocloc", search_path):
            if _run(folder, path, "ids", device).returncode == 0:
                version = re.match(r"\d+(\.\d+)+", _run(folder, path, "--version").stdout)
                found.append(Compiler(path, tuple(map(int, version[0].split("."))) if version else (), device))
    return found


def find(*devices: str) -> Compiler:
    """The newest compiler on the PATH for the first of the devices that any knows."""
    if shutil.which("ocloc") is None:
        raise Error(
            "Intel's ocloc cannot be found on the PATH; on Debian 12 or Ubuntu, run "
            f"`apt-get install intel-opencl-icd libigc-tools`. For later GPUs, {_INSTALL}"
        )
    for device in devices:
        if found := _compilers(os.environ.get("PATH", ""), device):
            return max(found, key=lambda compiler: compiler.version)
    raise Error(f"no ocloc on the PATH knows the device {devices[0]}; {_INSTALL}")


def _field(tokens: str, token: int, index: int) -> int:
    found = re.search(rf"Token {token}\s+4 Size \d+\s+Hex((?: [0-9a-f]+)+)", tokens)
    content = bytes(int(byte, 16) for byte in found[1].split()) if found else b""
    return int.from_bytes(content[4 * index : 4 * index + 4], "little")


def _from_tokens(parts: Path, device: str, warned: bool) -> Binary:
    tokens, code = (parts / "PTM.txt").read_text(errors="replace"), ""
    # A current disassembler has dropped old GPUs too.
    tools = _on_path("iga64", os.environ.get("PATH", "")) if device in _IGA_PLATFORMS else []
    for iga, heap in itertools.product(tools, parts.glob("*KernelHeap.dat")):
        result = _run(str(parts), iga, "-d", f"-p={_IGA_PLATFORMS[device]}", str(heap))
        if result.returncode == 0:
            code = result.stdout
            break
    scratch = sum(_field(tokens, *field) for field in _SCRATCH_BYTES)
    return Binary(
        _field(tokens, *_SIMD_WIDTH), _field(tokens, *_REGISTERS) or 128, warned or scratch > 0, scratch, code
    )


def _from_zebin(parts: Path, warned: bool) -> Binary:
    kernel = msgspec.yaml.decode((parts / ".ze_info").read_bytes(), type=_ZeInfo).kernels[0]
    facts, buffers = kernel.execution_env, sum(memory.size for memory in kernel.per_thread_memory_buffers)
    code = "".join(path.read_text(errors="replace") for path in sorted(parts.glob(".text.*.asm")))
    scratch = max(facts.spill_size + facts.private_size, buffers)
    ids = sum(each.size for each in kernel.per_thread_payload_arguments if each.arg_type == "local_id")
    payload = Payload(ids, facts.inline_data_payload_size, kernel.payload_arguments)
    return Binary(facts.simd_size, facts.grf_count, warned or scratch > 0, scratch, code, payload)


@functools.lru_cache(maxsize=256)
def binary(source: str, compiler: Compiler) -> Binary:
    """Compile one kernel, with no build options, and disassemble it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source, encoding="utf-8")
        device, naming = ("-device", compiler.device), ("-output", "kernel", "-output_no_suffix")
        result = _run(folder, compiler.path, "compile", "-file", "kernel.cl", *device, *naming)
        log = (result.stdout + result.stderr).strip()
        if result.returncode:
            raise Error(f"{compiler.name} cannot compile a kernel for {compiler.device}. It said:\n{log[:2000]}")
        output = "kernel.bin" if Path(folder, "kernel.bin").exists() else "kernel"
        _run(folder, compiler.path, "disasm", "-file", output, *device, "-dump", "parts")
        parts = Path(folder, "parts")
        try:
            old, warned = (parts / "PTM.txt").exists(), "spilled" in log
            return _from_tokens(parts, compiler.device, warned) if old else _from_zebin(parts, warned)
        except (OSError, IndexError, msgspec.DecodeError) as error:
            raise Error(f"{compiler.name} writes a binary format that inspect cannot read; {_INSTALL}") from error


def binaries(sources: Iterable[str], compiler: Compiler) -> dict[str, Binary]:
    """Each distinct source's binary, with its assembly, compiled on several cores."""
    distinct, results = list(dict.fromkeys(sources)), {}
    pool = ThreadPoolExecutor(min(cores(), _MOST_AT_ONCE))
    try:
        for source, result in zip(distinct, pool.map(lambda each: binary(each, compiler), distinct), strict=True):
            if not result.assembly:
                raise Error(f"{compiler.name} needs an iga64 for {compiler.device}: `apt-get install libigc-tools`")
            results[source] = result
            _log.info("running Intel's GPU compiler", extra={"progress": (len(results), len(distinct))})
    finally:
        pool.shutdown(cancel_futures=True)
    return results
