"""Building OpenCL programs, through the cache of their binaries, and with the help of other processes."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyopencl as cl

from ..cache import BINARIES, key_of
from ..errors import Error
from ..processes import Child, Failure, Pool, cores, shared
from .devices import Device, find_device
from .opencl import context_of

# Each builder takes most of a second to start, and a few hundred megabytes.
_MOST_BUILDERS = 4
_WORTH_SHARING_SECONDS = 3.0
_WORTH_SHARING_SOURCES = 8
_PATIENCE_SECONDS = 5.0
_LINGER_SECONDS = 2.0
_BUILD_SECONDS = 600.0
_HANDOVER = threading.Lock()
_log = logging.getLogger("topi_intel")


def _device_key(device: Device) -> str:
    """Equal for devices that take each other's binaries."""
    return "\0".join((device.platform, device.identity, str(device.device_id), device.driver))


def _key(source: str, device: Device) -> str:
    return key_of(_device_key(device), source)


def _built(device: Device, *contents: Any) -> Any:
    # pyopencl's public Program adds build options, a cache with no checksum, and a warning for any build log.
    program: Any = cl._cl._Program(context_of(device.handle), *contents)
    try:
        program._build(options=b"", devices=[device.handle])
    except cl.Error as error:
        log = program.get_build_info(device.handle, cl.program_build_info.LOG).strip()
        raise Error(f"the OpenCL compiler of {device.name} rejected a kernel ({error}):\n{log[:4000]}") from error
    return program


def _from_binary(binary: bytes | None, device: Device) -> Any:
    """The program, or None. A driver may abort the process on a damaged binary, so it must never get one."""
    with contextlib.suppress(Error, cl.Error):
        return _built(device, [device.handle], [binary]) if binary else None
    return None


def _binary(program: Any) -> bytes:
    return bytes(program.get_info(cl.program_info.BINARIES)[0])


def build_programs(sources: Iterable[str], device: Device, *, cache: bool = True) -> dict[str, Any]:
    """One built program for each distinct source."""
    programs: dict[str, Any] = dict.fromkeys(sources)
    if cache:
        with ThreadPoolExecutor(min(cores(), _MOST_BUILDERS)) as threads:
            loaded = threads.map(lambda source: _from_binary(BINARIES.read(_key(source, device)), device), programs)
            programs = dict(zip(programs, loaded, strict=True))
    missing = [source for source, program in programs.items() if program is None]
    with contextlib.closing(Builders.left_for(device) or Builders(device, cache)) as builders:
        for done, (source, binary) in enumerate(builders.share(missing), 1):
            programs[source] = _from_binary(binary, device)
            if programs[source] is None:
                programs[source] = _built(device, source)
                with contextlib.suppress(cl.Error):
                    if cache:
                        BINARIES.write(_key(source, device), _binary(programs[source]))
            _log.info("Building kernels", extra={"progress": (done, len(missing))})
    return programs


class Builders:
    """Other processes that run the driver's compiler. They start only once there is enough to do."""

    _left: dict[str, Builders] = {}

    def __init__(self, device: Device, cache: bool = True) -> None:
        self._device, self._cache = device, cache
        self.count = min(cores() - 1, _MOST_BUILDERS) if device.intel else 0
        self._pool: Pool | None = None
        self._offering = threading.Lock()
        self._jobs: dict[str, Future[bytes | Failure] | None] = {}

    def start(self) -> None:
        """Have the processes get ready, for work that is sure to come."""
        if self._pool is None and self.count:
            self._pool = Pool(self.count, functools.partial(_prepare, self._device.index))

    def offer(self, source: str) -> None:
        """Begin on a source that will be needed, if the cache lacks its binary. Any thread may call this."""
        with self._offering:
            if source in self._jobs or BINARIES.find(_key(source, self._device)):
                return
            self._jobs[source] = None
            if len(self._jobs) >= _WORTH_SHARING_SOURCES:
                self.start()
            if self._pool is not None:
                self._submit(list(self._jobs))

    def leave(self) -> None:
        """Begin nothing more, but stay for a moment, as `build_programs` usually comes next."""
        if self._pool is None:
            return
        with self._offering:
            self._jobs = {source: job for source, job in self._jobs.items() if job and not job.cancel()}
        if (earlier := self.left_for(self._device)) is not None:
            earlier.close()
        self._left[_device_key(self._device)] = self
        timer = threading.Timer(_LINGER_SECONDS, self._expire)
        timer.daemon = True
        timer.start()

    @classmethod
    def left_for(cls, device: Device) -> Builders | None:
        """Take over the builders that a compile has left."""
        with _HANDOVER:
            return cls._left.pop(_device_key(device), None)

    def _expire(self) -> None:
        with _HANDOVER:
            if self._left.get(_device_key(self._device)) is self:
                self._left.pop(_device_key(self._device)).close()

    def share(self, sources: list[str]) -> Iterator[tuple[str, bytes | None]]:
        """Each source, with its binary if another process has made it."""
        # The longest go first, so that nobody ends up waiting for one of them.
        sources, start = sorted(sources, key=len, reverse=True), time.monotonic()
        for done, source in enumerate(sources):
            if done >= 2 and (time.monotonic() - start) / done * (len(sources) - done) > _WORTH_SHARING_SECONDS:
                self.start()
            if self._pool is not None:
                rest = sources[done:]
                yield from shared(dict(zip(rest, self._submit(rest), strict=True)), _PATIENCE_SECONDS)
                return
            yield source, None

    def _submit(self, sources: list[str]) -> list[Future[bytes | Failure]]:
        assert self._pool is not None
        jobs = {source: self._jobs.get(source) or self._pool.submit(self._build, source) for source in sources}
        self._jobs.update(jobs)
        return list(jobs.values())

    def _build(self, child: Child, source: str) -> bytes:
        binary = child.call(_BUILD_SECONDS, _binary_for, source, self._device.index, _device_key(self._device))
        if binary and self._cache:
            BINARIES.write(_key(source, self._device), binary)
        return binary

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


def _prepare(index: int) -> None:
    """A driver's first build also loads its compiler."""
    _built(find_device(index), "__kernel void nothing(void) {}")


def _binary_for(source: str, index: int, key: str) -> bytes:
    """A child's job. One that finds another device or driver at that index makes nothing."""
    device = find_device(index)
    return _binary(_built(device, source)) if _device_key(device) == key else b""
