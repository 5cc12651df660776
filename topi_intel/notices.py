"""What a compile tells its user, and the files that it reads, kept so that a cached result can stand in for it."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from .errors import TuningLogWarning
from .support.versions import file_digest, file_state

_CATEGORIES = {category.__name__: category for category in (UserWarning, TuningLogWarning)}


@dataclass(frozen=True)
class Notice:
    """A record for the package's logger, or a warning."""

    kind: int | str
    """The record's level, or the name of the warning's class."""
    message: str

    def give(self, stacklevel: int = 1) -> None:
        if (transcript := _current.get()) is not None:
            transcript.notices.append(self)
        if isinstance(self.kind, int):
            logging.getLogger("topi_intel").log(self.kind, "%s", self.message)
        else:
            warnings.warn(self.message, _CATEGORIES[self.kind], stacklevel=stacklevel + 1)


@dataclass
class Transcript:
    """One compile's dealings with the outside."""

    notices: list[Notice] = field(default_factory=list)
    files: dict[str, str | None] = field(default_factory=dict)
    """The digest of each file that was read besides the model's own."""
    states: dict[str, tuple[int, ...] | None] = field(default_factory=dict)
    """The `file_state` of each file that was read, from before its digest was taken."""

    def files_match(self) -> bool:
        return all(file_digest(name) == digest for name, digest in self.files.items())

    def files_untouched(self) -> bool:
        """Whether the digests are of what the compiler read. A file's dates alone are too coarse to say."""
        return all(file_state(name) == state for name, state in self.states.items()) and self.files_match()


_current: ContextVar[Transcript | None] = ContextVar("transcript", default=None)


@contextlib.contextmanager
def transcribing() -> Iterator[Transcript]:
    """Collects what is told and read meanwhile, whether or not anybody listens."""
    transcript = Transcript()
    token = _current.set(transcript)
    try:
        yield transcript
    finally:
        _current.reset(token)


def log(level: int, message: str, *values: object) -> None:
    """As `Logger.log`."""
    Notice(level, message % values if values else message).give()


def warn(message: str, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """As `warnings.warn`."""
    Notice(category.__name__, message).give(stacklevel + 1)


def reading(path: str | os.PathLike[str]) -> None:
    """Call before reading a file that the compiled model will depend on."""
    if (transcript := _current.get()) is not None and os.fspath(path) not in transcript.files:
        transcript.states[os.fspath(path)] = file_state(path)
        transcript.files[os.fspath(path)] = file_digest(path)
