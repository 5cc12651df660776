"""A TVM RPC server that measures for a tuner on another machine.

A trial arrives as a workload and a config, and is built here: building takes most of a trial's time, so that is what
more machines must share. Each session drives a `LocalBench`, whose child processes keep a bad kernel from the server.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import psutil
import tvm_ffi
from tvm import rpc

from .. import __version__
from ..errors import Error
from ..kernels import lookup
from ..runtime import Plan, find_device
from ..runtime.archive import read_plan
from ..support.processes import Failure
from ..workloads import Workload
from .bench import Batch, LocalBench
from .tracker import Queue

FUNCTION = "topi_intel.worker"
_PORTS = 100
logger = logging.getLogger("topi_intel")


def _plain(result: Any) -> Any:
    if isinstance(result, Failure):
        return {"kind": result.kind, "detail": result.detail}
    return result if isinstance(result, float) else result.tolist()


class _Session:
    """One tuner's stay. The server forks for each, so OpenCL is opened by nothing but the bench's children."""

    _bench: LocalBench

    def __init__(self, device: int) -> None:
        self._device = device
        self._plans: list[Plan] = []

    def __call__(self, request: str, data: bytes) -> str:
        action, arguments = json.loads(str(request))
        actions: dict[str, Any] = {"open": self._open, "measure": self._measure, "contest": self._contest}
        try:
            result = self._upload(bytes(data)) if action == "upload" else actions[action](**arguments)
        except Error as error:
            return json.dumps({"error": str(error)})
        return json.dumps({"result": result})

    def _open(self, version: str, target: str | None) -> dict[str, Any]:
        if version != __version__:
            raise Error(f"a worker has topi-intel {__version__} and the tuner {version}; install the same on both")
        self._bench = LocalBench(self._device, target)
        return dataclasses.asdict(self._bench.site) | {"family": self._bench.site.family.to_json()}

    def _measure(self, workload: dict[str, Any], configs: list[dict[str, Any]], **rest: Any) -> list[Any]:
        batch = Batch(Workload.from_json(workload), tuple(map(lookup.config_from_json, configs)), **rest)
        return [_plain(result) for *_, result in self._bench.measure([batch])]

    def _upload(self, archive: bytes) -> int:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.tpi")
            path.write_bytes(archive)
            self._plans.append(read_plan(path))
        return len(self._plans)

    def _contest(self, seconds: float, share: float) -> list[Any]:
        plans, self._plans = self._plans, []
        return [_plain(result) for result in self._bench.contest(plans, seconds, share)]


def _end_with(owner: psutil.Process) -> NoReturn:
    """TVM's server outlives a killed parent, and lingers in silence once its listening thread has failed."""
    while True:
        time.sleep(0.2)
        state = rpc.server.PopenRPCServerState.current
        with contextlib.suppress(psutil.Error):
            if owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE and (not state or state.thread.is_alive()):
                continue
        for session in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                session.kill()
        os._exit(1)


def _install(device: int, owner: int) -> None:
    session = _Session(device)
    tvm_ffi.register_global_func(FUNCTION, lambda request, data: session(request, data), override=True)
    threading.Thread(target=_end_with, args=(psutil.Process(owner),), daemon=True).start()


def serve(queue: Queue, device: int | str | None = None, host: str = "127.0.0.1", port: int = 9091) -> NoReturn:
    """Offer a device to a tracker's tuners, on the first free port from `port`, until interrupted."""
    found = find_device(device)
    while True:
        queue.free_workers()  # Only for its error, if there is no tracker.
        try:
            server = rpc.Server(
                host,
                port,
                min(port + _PORTS, 65536),
                tracker_addr=(queue.host, queue.port),
                key=queue.key,
                custom_addr=None if host in ("0.0.0.0", "::") else host,
                silent=True,
                server_init_callback=functools.partial(_install, found.index, os.getpid()),
            )
        except (OSError, ValueError, OverflowError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise Error(
                f"cannot listen on {host} from port {port} ({cause}); choose another --host or --port"
            ) from None
        try:
            logger.info("Serving %s on %s:%d, as %r at %s", found.label, host, server.port, queue.key, queue.address)
            while server.proc.is_alive():
                time.sleep(0.2)
        finally:
            server.terminate()
        logger.warning("The RPC server has stopped; starting it again")
