"""A child process that may crash or hang without taking its parent along.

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
from collections.abc import Callable
from typing import IO, Any, TypeVar

from ..errors import Error
from ..runtime.builders import receive, send

T = TypeVar("T")
_SLICE_SECONDS = 0.1
_START_SECONDS = 120.0


class Failure(Exception):
    """Why a job gave no result. `kind` is a failure as tuning logs name it."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail[:500]

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Child:
    """Runs functions of importable modules, one at a time. It starts on first use, and again after a failure.

    `setup` runs first in each new process, outside any call's timeout. `scratch` is a folder for kernel binaries.
    """

    def __init__(self, setup: Callable[[], object] | None = None, scratch: str | None = None) -> None:
        self._setup, self._scratch = setup, scratch
        self._process: subprocess.Popen[bytes] | None = None
        self._errors: IO[bytes] | None = None
        self._closed = False

    def call(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """The function's result. A crash, a hang or an exception is a `Failure`."""
        self.start()
        result: T = self._exchange(timeout, function, args)
        return result

    def start(self) -> None:
        """Have the process ready. What fails here is no candidate's fault, and so is an `Error`."""
        if self._process is not None and self._process.poll() is None:
            return
        if self._closed:
            raise Error("tuning has stopped")
        self.kill()
        # A BLAS thread spins for a while after each product, on a core that a kernel is being timed on.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= {"OPENBLAS_NUM_THREADS": "1"} | ({"TOPI_INTEL_CACHE": self._scratch} if self._scratch else {})
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", self._scratch or ""]
        try:
            self._errors, pipe = tempfile.TemporaryFile(), subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors, env=environment)
            if self._setup is not None:
                self._exchange(_START_SECONDS, self._setup, ())
        except (OSError, Failure) as error:
            self.kill()
            raise Error(f"cannot start a process for tuning: {getattr(error, 'detail', error)}") from error

    def _exchange(self, timeout: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        process, request, answers = self._process, pickle.dumps((function, args), protocol=5), []
        assert process is not None

        def talk() -> None:
            assert process.stdin and process.stdout
            with contextlib.suppress(OSError, ValueError):
                send(process.stdin, request)
                answers.append(receive(process.stdout))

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
        while request := receive(incoming):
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
            send(answers, pickle.dumps(result, protocol=5))
