"""Building OpenCL programs, through a checksummed cache of their binaries."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl as cl

from ..errors import Error
from ..files import atomic_write
from .devices import Device
from .opencl import context_of

_FORMAT = "binaries-1"
_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_THREADS = 8
_log = logging.getLogger("topi_intel")


def cache_folder() -> Path:
    """Where binaries are kept. It is safe to delete at any time."""
    return Path(os.environ.get("TOPI_INTEL_CACHE") or platformdirs.user_cache_dir("topi-intel")) / _FORMAT


def _entry(source: str, device: Device) -> Path:
    key = "\0".join((device.platform, device.identity, str(device.device_id), device.driver, source))
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()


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


def _from_source(source: str, device: Device, cache: bool) -> Any:
    program = _built(device, source)
    if cache:
        entry = _entry(source, device)
        with contextlib.suppress(OSError, Error, cl.Error):  # Without a cache, the next start is only slower.
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if binary := bytes(program.get_info(cl.program_info.BINARIES)[0]):
                atomic_write(entry, _checksum(entry, binary) + binary, durable=False)
    return program


def build_programs(sources: Iterable[str], device: Device, *, cache: bool = True) -> dict[str, Any]:
    """One built program for each distinct source."""
    context_of(device.handle)  # Made before any thread could make a second one.
    programs = {source: _from_cache(source, device) if cache else None for source in dict.fromkeys(sources)}
    missing = [source for source, program in programs.items() if program is None]
    # Intel's compilers work in parallel. Others hold a global lock, or are not safe to call so.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS) if device.intel else 1)
    try:
        built = pool.map(lambda source: _from_source(source, device, cache), missing)
        for done, (source, program) in enumerate(zip(missing, built, strict=True), 1):
            programs[source] = program
            _log.info("building kernels", extra={"progress": (done, len(missing))})
    finally:
        pool.shutdown(cancel_futures=True)
    return programs
