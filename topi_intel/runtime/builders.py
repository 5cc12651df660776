"""Processes that help to compile kernels. Threads cannot: Intel's CPU runtime compiles under one lock a process."""

from __future__ import annotations

import collections
import contextlib
import os
import subprocess
import sys
import threading
from typing import IO

from .devices import Device

_LENGTH_BYTES = 8


def send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(_LENGTH_BYTES, "little") + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    """The next message; empty if the other side has gone, even halfway through it."""
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    message = stream.read(length)
    return message if len(message) == length else b""


class Builders:
    """Take sources from the end of `waiting`, and leave their binaries in `binaries`.

    They only save time: a source that one takes and fails on is missing from `binaries`, for the caller to build.
    """

    def __init__(self, waiting: collections.deque[str]) -> None:
        self.binaries: dict[str, bytes] = {}
        self._waiting = waiting
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []

    def start(self, count: int, device: Device, key: str) -> None:
        """`key` describes the device and its driver. A process that finds another at that index does nothing."""
        if not sys.executable or getattr(sys, "frozen", False):
            return
        # multiprocessing would import the user's main module again, and so run a script that has no guard.
        command = [sys.executable, "-P", "-c", f"from {__package__}.programs import serve; serve({device.index})"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        pipe = subprocess.PIPE
        with contextlib.suppress(OSError):
            for _ in range(count):
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
                self._processes.append(process)
                self._threads.append(threading.Thread(target=self._feed, args=(process, key), daemon=True))
                self._threads[-1].start()

    def _feed(self, process: subprocess.Popen[bytes], key: str) -> None:
        assert process.stdin and process.stdout
        with contextlib.suppress(IndexError, OSError):  # No source is left, or the process has ended.
            if process.stdout.readline() != f"{key!a}\n".encode():
                return
            while True:
                source = self._waiting.pop()
                send(process.stdin, source.encode())
                if not (binary := receive(process.stdout)):
                    return
                self.binaries[source] = binary

    def wait(self, seconds: float) -> None:
        """Give each a while to finish the source that it has."""
        for thread in self._threads:
            thread.join(seconds)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            with contextlib.suppress(OSError), process:  # Leaving the block closes the pipes and reaps the process.
                pass
