"""Building OpenCL programs, through a checksummed cache of their binaries."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl as cl

from ..errors import Error
from ..files import atomic_write
from ..processes import Child, Pool, cores
from .devices import Device, find_device, list_devices
from .opencl import context_of

_FORMAT = "binaries-1"
_DIGEST_BYTES = hashlib.sha256().digest_size
# Each builder takes most of a second to start, and a few hundred megabytes.
_MOST_BUILDERS = 3
_WORTH_SHARING_SECONDS = 3.0
_PATIENCE_SECONDS = 5.0
_BUILD_SECONDS = 600.0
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


def build_programs(sources: Iterable[str], device: Device, *, cache: bool = True) -> dict[str, Any]:
    """One built program for each distinct source."""
    programs = {source: _from_cache(source, device) if cache else None for source in dict.fromkeys(sources)}
    missing = [source for source, program in programs.items() if program is None]
    for done, (source, binary) in enumerate(_with_help(missing, device), 1):
        programs[source] = _build_missing(source, device, cache, binary)
        _log.info("Building kernels", extra={"progress": (done, len(missing))})
    return programs


def _with_help(sources: list[str], device: Device) -> Iterator[tuple[str, bytes | None]]:
    """Each source, with its binary if another process has made it. Those start once the rest looks long."""

    def build(child: Child, source: str) -> bytes:
        return child.call(_BUILD_SECONDS, _binary_for, source, device.index, _device_key(device))

    helpers, start = min(cores() - 1, _MOST_BUILDERS) if device.intel else 0, time.monotonic()
    for done, source in enumerate(sources):
        if helpers and done >= 2 and (time.monotonic() - start) / done * (len(sources) - done) > _WORTH_SHARING_SECONDS:
            with contextlib.closing(Pool(helpers, _prepare)) as pool:
                yield from pool.share(build, sources[done:], _PATIENCE_SECONDS)
            return
        yield source, None


def _prepare() -> None:
    list_devices()


def _binary_for(source: str, index: int, key: str) -> bytes:
    """A child's job. One that finds another device or driver at that index makes nothing."""
    device = find_device(index)
    return _binary(_built(device, source)) if _device_key(device) == key else b""
