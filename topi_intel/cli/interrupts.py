"""Ctrl-C, wherever it lands."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def plain_interrupts() -> Iterator[None]:
    """Whatever is raised after Ctrl-C leaves the block as `KeyboardInterrupt`.

    TVM turns one that passes through C++ into an error of its own, and so does an extension module that is loading.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed, report = threading.Event(), sys.unraisablehook

    def interrupt(*_: Any) -> None:
        pressed.set()
        raise KeyboardInterrupt

    def retry(lost: Any) -> None:
        """Python prints and drops an exception in a destructor, of which TVM's objects have many."""
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        elif not pressed.is_set():
            report(lost)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = retry
    try:
        yield
    except Exception as error:
        if pressed.is_set():
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = report
