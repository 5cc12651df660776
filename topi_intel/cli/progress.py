"""The package's log and warnings, on standard error."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from ..support.text import printable

_SECONDS_BETWEEN_LINES = 3.0


class ProgressHandler(logging.Handler):
    """Records with `progress=(done, total)` rewrite one line on a terminal, and are thinned out elsewhere."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._terminal = stream, stream.isatty()
        self._shown = 0
        self._last_line = -_SECONDS_BETWEEN_LINES

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(" ".join(record.getMessage().split("\n")))
        progress = getattr(record, "progress", None)
        self.erase()
        if progress is None:
            print(f"warning: {text}" if record.levelno >= logging.WARNING else text, file=self._stream)
        else:
            self._show_progress(text, *progress)
        self._stream.flush()

    def _show_progress(self, text: str, done: int, total: int) -> None:
        line = f"[{done}/{total}] {text}"
        if self._terminal:
            if done < total:  # The last step leaves the line clear for what standard output prints next.
                line = line[: shutil.get_terminal_size().columns - 1]
                self._stream.write(line)
                self._shown = len(line)
        elif done >= total or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            print(line, file=self._stream)
            self._last_line = time.monotonic()

    def erase(self) -> None:
        if self._shown:
            self._stream.write(f"\r{' ' * self._shown}\r")
            self._stream.flush()
            self._shown = 0


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Show progress, and each warning as one line, for the length of a command."""
    log, handler = logging.getLogger("topi_intel"), ProgressHandler(sys.stderr)
    level, propagate = log.level, log.propagate

    def show_warning(message: Warning | str, *_where: Any, **_more: Any) -> None:
        log.warning("%s", message)

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # A library that sets up the root logger would print every record again.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            yield
    finally:
        handler.erase()
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
