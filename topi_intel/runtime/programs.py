"""Building OpenCL programs, through a checksummed cache of their binaries."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl as cl

from ..errors import Error
from ..files import atomic_write
from .builders import Builders, receive, send
from .devices import Device, find_device
from .opencl import context_of

_FORMAT = "binaries-1"
_DIGEST_BYTES = hashlib.sha256().digest_size
# Each builder takes most of a second to start, and a few hundred megabytes.
_MOST_BUILDERS = 3
_WORTH_SHARING_SECONDS = 3.0
_PATIENCE_SECONDS = 5.0
_log = logging.getLogger("topi_intel")


def cache_folder() -> Path:
    """Where binaries are kept. It is safe to delete at any time."""
    return Path(os.environ.get("TOPI_INTEL_CACHE") or platformdirs.user_cache_dir("topi-intel")) / _FORMAT


def _device_key(device: Device) -> str:
    """Equal for devices that take each other's binaries."""
    return "\0".join((device.platform, device.identity, str(device.device_id), device.driver))


def _entry(source: str, device: Device) -> Path:
    return cache_folder() / hashlib.sha256(f"{_device_key(device)}\0{source}".encode()).hexdigest()


def _checksum(entry: Path, binary: bytes) -> bytes:
    """Covers the key too, so that a whole entry under another's name does not pass."""
    return hashlib.sha256(entry.name.encode() + binary).digest()


def _built(device: Device, *contents: Any) -> Any:
    # pyopencl's public Program adds build options, a cache with no checksum, and a warning for any build log.
    program: Any = cl._cl._Program(context_of(device.handle), *contents)
    try:
        program._build(options=b"", devices=[device.handle])
    except cl.Error as error:
        log = program.get_build_info(device.handle, cl.program_build_info.LOG).strip()
        raise Error(f"the OpenCL compiler of {device.name} rejected a kernel ({error}):\n{log[:4000]}") from error
    return program


def _from_cache(source: str, device: Device) -> Any:
    entry = _entry(source, device)
    try:
        stored = entry.read_bytes()
        checksum, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        # A driver may abort the process on a damaged binary, so it must never see one.
        return _built(device, [device.handle], [binary]) if checksum == _checksum(entry, binary) else None
    except (OSError, Error, cl.Error):
        return None


def _binary(program: Any) -> bytes:
    return bytes(program.get_info(cl.program_info.BINARIES)[0])


def _build_missing(source: str, device: Device, cache: bool, binary: bytes | None = None) -> Any:
    """From the binary that another process has made, if there is one that loads, else from the source."""
    program = None
    if binary:
        with contextlib.suppress(Error, cl.Error):
            program = _built(device, [device.handle], [binary])
    if program is None:
        program, binary = _built(device, source), None
    if cache:
        entry = _entry(source, device)
        with contextlib.suppress(OSError, Error, cl.Error):  # Without a cache, the next start is only slower.
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if binary := binary or _binary(program):
                atomic_write(entry, _checksum(entry, binary) + binary, durable=False)
    return program


def _spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


def build_programs(sources: Iterable[str], device: Device, *, cache: bool = True) -> dict[str, Any]:
    """One built program for each distinct source."""
    programs = {source: _from_cache(source, device) if cache else None for source in dict.fromkeys(sources)}
    missing = [source for source, program in programs.items() if program is None]
    waiting, start = collections.deque(missing), time.monotonic()
    helpers = min(_spare_cores(), _MOST_BUILDERS) if device.intel else 0
    with contextlib.closing(Builders(waiting)) as builders:
        for done, source in enumerate(_taken_from(waiting), 1):
            programs[source] = _build_missing(source, device, cache)
            if left := len(missing) - done - len(builders.binaries):
                _log.info("Building kernels", extra={"progress": (len(missing) - left, len(missing))})
            if helpers and done >= 2 and (time.monotonic() - start) / done * left > _WORTH_SHARING_SECONDS:
                builders.start(helpers, device, _device_key(device))
                helpers = 0
        builders.wait(_PATIENCE_SECONDS)
    for source in missing:
        if programs[source] is None:
            programs[source] = _build_missing(source, device, cache, builders.binaries.get(source))
    if missing:
        _log.info("Building kernels", extra={"progress": (len(missing), len(missing))})
    return programs


def _taken_from(waiting: collections.deque[str]) -> Iterator[str]:
    with contextlib.suppress(IndexError):  # Other threads take from it too, so a look beforehand would prove nothing.
        while True:
            yield waiting.popleft()


def serve(index: int) -> None:
    """The work of one of the `Builders`: sources in, binaries out."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A driver may print.
    device = find_device(index)
    answers.write(f"{_device_key(device)!a}\n".encode())
    answers.flush()
    while source := receive(sys.stdin.buffer):
        send(answers, _binary(_built(device, source.decode())))
