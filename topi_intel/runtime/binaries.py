"""Programs from sources and from binaries, and the cache of the binaries."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import pyopencl as cl

from ..errors import Error
from ..support.cache import BINARIES, key_of
from .bundles import Bundle
from .devices import Device
from .opencl import context_of

_SEE = b"see "
"""Starts the entry of a source that was built with others. The key of their binary follows."""


def device_key(device: Device) -> str:
    """Equal for devices that take each other's binaries."""
    return "\0".join((device.platform, device.identity, str(device.device_id), device.driver))


def _key(device: Device, *sources: str) -> str:
    return key_of(device_key(device), *sources)


def built(device: Device, *contents: Any) -> Any:
    """The program of a source, or of devices and their binaries."""
    # pyopencl's public Program adds build options, a cache with no checksum, and a warning for any build log.
    program: Any = cl._cl._Program(context_of(device.handle), *contents)
    try:
        program._build(options=b"", devices=[device.handle])
    except cl.Error as error:
        log = program.get_build_info(device.handle, cl.program_build_info.LOG).strip()
        raise Error(f"the OpenCL compiler of {device.name} rejected a kernel ({error}):\n{log[:4000]}") from error
    return program


def from_binary(binary: bytes | None, device: Device) -> Any:
    """The program, or None. A driver may abort the process on a damaged binary, so it must never get one."""
    with contextlib.suppress(Error, cl.Error):
        return built(device, [device.handle], [binary]) if binary else None
    return None


def binary_of(program: Any) -> bytes:
    """Empty if the driver gives none."""
    with contextlib.suppress(cl.Error):
        return bytes(program.get_info(cl.program_info.BINARIES)[0])
    return b""


def is_cached(source: str, device: Device) -> bool:
    """Whether `recall` is likely to find it."""
    return BINARIES.find(_key(device, source)) is not None


def remember(bundle: Bundle, binary: bytes, device: Device) -> None:
    """Cache a binary, for any model that has one of its sources."""
    if not binary:
        return
    key = _key(device, *bundle)
    BINARIES.write(key, binary)
    for source in bundle if len(bundle) > 1 else ():
        BINARIES.write(_key(device, source), _SEE + key.encode())


def recall(sources: Iterable[str], device: Device) -> dict[str, Any]:
    """The programs of the sources that are cached."""
    loaded: dict[bytes | None, Any] = {}
    programs = {}
    for source in sources:
        if (entry := BINARIES.read(_key(device, source))) not in loaded:
            binary = BINARIES.read(entry[len(_SEE) :].decode()) if entry and entry.startswith(_SEE) else entry
            loaded[entry] = from_binary(binary, device)
        if loaded[entry] is not None:
            programs[source] = loaded[entry]
    return programs
