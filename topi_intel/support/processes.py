"""Child processes that may crash or hang without taking their parent along.

Threads would not do for building either: Intel's CPU runtime compiles under one lock a process.
TVM's own pool keeps its timeout inside the worker, where a kernel that overruns the heap can disable it.
`multiprocessing` would import the user's main module again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import IO, Any, TypeVar

import cloudpickle

from ..errors import Error
from .cache import SCRATCH

A = TypeVar("A")
T = TypeVar("T")
_LENGTH_BYTES = 8
_SLICE_SECONDS = 0.1
_START_SECONDS = 120.0


def cores() -> int:
    """How many processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(_LENGTH_BYTES, "little") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes:
    """The next message; empty if the other side has gone, even halfway through it."""
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    message = stream.read(length)
    return message if len(message) == length else b""


class Failure(Exception):
    """Why a job gave no result. `kind` is a failure as tuning logs name it."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail[:500]

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Child:
    """Runs functions, one at a time. It starts on first use, and again after a failure.

    `setup` runs first in each new process, outside any call's timeout. `scratch` is a folder for kernel binaries.
    Functions and classes of a user's script travel by value, and come back as the script's own.
    """

    def __init__(self, setup: Callable[[], object] | None = None, scratch: str | None = None) -> None:
        self._setup, self._scratch = setup, scratch
        self._process: subprocess.Popen[bytes] | None = None
        self._errors: IO[bytes] | None = None
        self._closed = False
        self._lock = threading.RLock()

    def call(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """The function's result. A crash, a hang or an exception is a `Failure`."""
        self.start()
        result: T = self._exchange(timeout, function, args)
        return result

    def start(self) -> None:
        """Have the process ready. What fails here is no candidate's fault, and so is an `Error`."""
        if self._process is not None and self._process.poll() is None:
            return
        try:
            self._spawn()
            if self._setup is not None:
                self._exchange(_START_SECONDS, self._setup, ())
        except (OSError, Failure) as error:
            self.kill()
            raise Error(f"cannot start a child process: {getattr(error, 'detail', error)}") from error

    def _spawn(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("this program has no Python interpreter to start")
        # A BLAS thread spins for a while after each product, on a core that a kernel is being timed on.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= {"OPENBLAS_NUM_THREADS": "1"} | ({SCRATCH: self._scratch} if self._scratch else {})
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", self._scratch or ""]
        with self._lock:  # Another thread may be closing this child.
            if self._closed:
                raise Error("the work has been stopped")
            self.kill()
            self._errors, pipe = tempfile.TemporaryFile(), subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors, env=environment)

    def _exchange(self, timeout: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            request = cloudpickle.dumps((function, args), protocol=5)
        except (pickle.PicklingError, TypeError) as error:
            raise Failure("run", f"the job cannot be sent to another process: {error}") from error
        process, answers = self._process, []
        if process is None:
            raise Failure("crash", "the process has been stopped")

        def talk() -> None:
            assert process.stdin and process.stdout
            with contextlib.suppress(OSError, ValueError):
                _send(process.stdin, request)
                answers.append(_receive(process.stdout))

        thread = threading.Thread(target=talk, daemon=True)
        thread.start()
        # Counting slices, not the clock, keeps a suspended machine from looking like a hung kernel.
        for _ in range(max(1, round(timeout / _SLICE_SECONDS))):
            thread.join(_SLICE_SECONDS)
            if not thread.is_alive():
                break
        else:
            self.kill()
            raise Failure("timeout", f"no answer within {timeout:g} s")
        if not any(answers):
            raise Failure("crash", self._last_words(process))
        result = pickle.loads(answers[0])
        if isinstance(result, Failure):
            raise result
        return result

    def _last_words(self, process: subprocess.Popen[bytes]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
        code, said = process.returncode, ""
        with contextlib.suppress(OSError, ValueError):
            if (errors := self._errors) is not None:
                errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
                said = errors.read().decode(errors="replace").strip()
        self.kill()
        end = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        return f"the process ended ({end}) {said}".strip()

    def kill(self) -> None:
        """End the process. The next call starts another."""
        with self._lock:
            process, errors, self._process, self._errors = self._process, self._errors, None, None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), process:  # Leaving the block closes the pipes and reaps the process.
                pass
        if errors is not None:
            errors.close()

    def close(self) -> None:
        self._closed = True
        self.kill()


class Pool:
    """Children that take jobs as they fall idle. A job is a function of a child and an item, run in a thread here."""

    def __init__(self, count: int, setup: Callable[[], object] | None = None, scratch: str | None = None) -> None:
        self._children = [Child(setup, scratch) for _ in range(count)]
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        self._started = [self._threads.submit(self._admit, child) for child in self._children]

    def _admit(self, child: Child) -> None:
        try:
            child.start()
        finally:
            self._idle.put(child)

    def ready(self) -> None:
        """Wait until every child has started."""
        for future in self._started:
            future.result()

    def has_idle_child(self) -> bool:
        """Whether a job would begin at once."""
        return not self._idle.empty()

    def submit(self, job: Callable[[Child, A], T], item: A) -> Future[T | Failure]:
        """Queue one job. It can be cancelled until a child that has started takes it."""

        def run() -> T | Failure:
            child = self._idle.get()
            try:
                return job(child, item)
            except Failure as failure:
                return failure
            finally:
                self._idle.put(child)

        return self._threads.submit(run)

    def map(self, job: Callable[[Child, A], T], items: Iterable[A]) -> list[T | Failure]:
        """Each item's result or failure."""
        return [future.result() for future in [self.submit(job, item) for item in items]]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.close()


def shared(jobs: Mapping[A, Future[T | Failure]], patience: float) -> Iterator[tuple[A, T | None]]:
    """Each item of a pool's jobs with a child's result, or with None for the caller to do it.

    The children only save time: the caller gets each job that they have not begun, and what they fail or linger on.
    """
    taken = []
    for item, future in jobs.items():
        if future.cancel():
            yield item, None
        else:
            taken.append((item, future))
    for item, future in taken:
        done = wait([future], patience).done and future.exception() is None
        result = future.result() if done else None
        yield item, None if isinstance(result, Failure) else result


def serve() -> None:
    """The child's side. It ends when its input does, so that not even a hung one outlives a killed parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    incoming, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A driver may print.
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        while request := _receive(incoming):
            requests.put(request)
        if scratch := sys.argv[1]:
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=listen).start()
    while True:
        try:
            function, args = pickle.loads(requests.get())
            result = function(*args)
        except Failure as failure:
            result = failure
        except Exception as error:
            result = Failure("run", str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):  # The parent has gone, which `listen` sees too.
            _send(answers, cloudpickle.dumps(result, protocol=5))
