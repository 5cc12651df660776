"""Building OpenCL programs, through the cache of their binaries, and with the help of other processes."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from ..errors import Error
from ..support.processes import Child, Failure, Pool, cores, shared
from . import binaries
from .binaries import device_key
from .bundles import Bundle, bundle_size, bundled, joined
from .devices import Device, find_device

# Each builder takes most of a second to start, and a few hundred megabytes.
_MOST_BUILDERS = 4
_WORTH_SHARING_SECONDS = 3.0
_WORTH_SHARING_SOURCES = 8
_PATIENCE_SECONDS = 5.0
_LINGER_SECONDS = 2.0
_BUILD_SECONDS = 600.0
_HANDOVER = threading.Lock()
_log = logging.getLogger("topi_intel")


def build_programs(sources: Iterable[str], device: Device, *, cache: bool = True) -> dict[str, Any]:
    """For each distinct source, a built program that has its kernels."""
    distinct = list(dict.fromkeys(sources))
    programs = binaries.recall(distinct, device) if cache else {}
    missing, cached = [source for source in distinct if source not in programs], len(programs)
    with contextlib.closing(Builders.left_for(device) or Builders(device, cache)) as builders:
        for bundle, binary in builders.share(missing):
            program = binaries.from_binary(binary, device)
            made = _build_here(bundle, device, cache) if program is None else dict.fromkeys(bundle, program)
            programs |= {source: made[source] for source in missing if source in made}
            _log.info("Building kernels", extra={"progress": (len(programs) - cached, len(missing))})
    return programs


def _build_here(bundle: Bundle, device: Device, cache: bool) -> dict[str, Any]:
    try:
        program = binaries.built(device, joined(bundle))
    except Error:
        if len(bundle) == 1:
            raise
        # Two kernels may have one name. Or one is at fault, and its own error has the right line numbers.
        return {source: _build_here((source,), device, cache)[source] for source in bundle}
    if cache:
        binaries.remember(bundle, binaries.binary_of(program), device)
    return dict.fromkeys(bundle, program)


class Builders:
    """Other processes that run the driver's compiler. They start only once there is enough to do."""

    _left: dict[str, Builders] = {}

    def __init__(self, device: Device, cache: bool = True) -> None:
        self._device, self._cache = device, cache
        self.count = min(cores() - 1, _MOST_BUILDERS) if device.intel else 0
        self._pool: Pool | None = None
        self._offering = threading.Lock()
        self._offered: list[str] = []
        self._jobs: dict[Bundle, Future[bytes | Failure]] = {}

    def start(self) -> None:
        """Have the processes get ready, for work that is sure to come."""
        if self._pool is None and self.count:
            self._pool = Pool(self.count, functools.partial(_prepare, self._device.index))

    def offer(self, source: str) -> None:
        """Begin on a source that will be needed, if the cache lacks its binary. Any thread may call this."""
        with self._offering:
            if source in self._offered or binaries.is_cached(source, self._device):
                return
            self._offered.append(source)
            if len(self._offered) >= _WORTH_SHARING_SOURCES:
                self.start()
            waiting = self._unassigned(self._offered)
            if self._pool is not None and len(waiting) >= bundle_size(self._device):
                self._submit(bundled(waiting, self._device))

    def leave(self) -> None:
        """Begin nothing more, but stay for a moment, as `build_programs` usually comes next."""
        if self._pool is None:
            return
        with self._offering:
            self._jobs = {bundle: job for bundle, job in self._jobs.items() if not job.cancel()}
        if (earlier := self.left_for(self._device)) is not None:
            earlier.close()
        self._left[device_key(self._device)] = self
        timer = threading.Timer(_LINGER_SECONDS, self._expire)
        timer.daemon = True
        timer.start()

    @classmethod
    def left_for(cls, device: Device) -> Builders | None:
        """Take over the builders that a compile has left."""
        with _HANDOVER:
            return cls._left.pop(device_key(device), None)

    def _expire(self) -> None:
        with _HANDOVER:
            if self._left.get(device_key(self._device)) is self:
                self._left.pop(device_key(self._device)).close()

    def share(self, sources: list[str]) -> Iterator[tuple[Bundle, bytes | None]]:
        """Bundles that cover the sources, each with its binary if another process has made it."""
        # The longest go first, so that nobody ends up waiting for one of them.
        waiting = sorted(self._unassigned(sources), key=len, reverse=True)
        bundles = bundled(waiting, self._device, parts=1 if self._pool is None else 2 * self.count + 1)
        start, done = time.monotonic(), 0
        while bundles and self._pool is None:
            done += len(bundles[0])
            yield bundles.pop(0), None
            left = (time.monotonic() - start) / done * (len(waiting) - done)
            if bundles and done >= 2 and left > _WORTH_SHARING_SECONDS:
                self.start()
        self._submit(bundles)
        needed = {bundle: job for bundle, job in self._jobs.items() if not set(bundle).isdisjoint(sources)}
        yield from shared(needed, _PATIENCE_SECONDS)

    def _unassigned(self, sources: list[str]) -> list[str]:
        assigned = {source for bundle in self._jobs for source in bundle}
        return [source for source in sources if source not in assigned]

    def _submit(self, bundles: list[Bundle]) -> None:
        for bundle in bundles:
            assert self._pool is not None
            self._jobs[bundle] = self._pool.submit(self._build, bundle)

    def _build(self, child: Child, bundle: Bundle) -> bytes:
        binary = child.call(_BUILD_SECONDS, _binary_for, joined(bundle), self._device.index, device_key(self._device))
        if self._cache:
            binaries.remember(bundle, binary, self._device)
        return binary

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


def _prepare(index: int) -> None:
    """A driver's first build also loads its compiler."""
    binaries.built(find_device(index), "__kernel void nothing(void) {}")


def _binary_for(source: str, index: int, key: str) -> bytes:
    """A child's job. One that finds another device or driver at that index makes nothing."""
    device = find_device(index)
    return binaries.binary_of(binaries.built(device, source)) if device_key(device) == key else b""
