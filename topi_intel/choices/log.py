"""A tuning log's file: reading all that can be read, and appending without harm to what is there."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .. import notices
from ..errors import Error, TuningLogWarning
from ..support.files import PathLike
from ..support.text import printable
from .records import MARK, Foreign, Record, decode, encode

_MOST_WARNINGS = 10
_BEFORE_MARK = re.compile(b"(?=" + re.escape(MARK) + b")")
_NOISE = codecs.BOM_UTF8 + b" \t\x00\x1a"
"""What editors, `cat`, Windows' `copy` and a loss of power leave between records."""


@dataclass(frozen=True)
class Contents:
    """What a file holds."""

    records: list[Record]
    skipped: list[tuple[int, str]]
    """Line numbers, with the causes."""
    is_log: bool
    """False for a file of some other kind, which must not be appended to."""
    entries: list[tuple[bytes, Record | None]]
    """The text of each record and of all that is skipped, in order."""


def _name(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a tuning log, not {type(path).__name__}")
    return repr(os.fspath(path))


def _bytes(path: PathLike) -> bytes:
    name = _name(path)
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise Error(
            f"cannot read the tuning log {name}: {error.strerror or error}; check the path, "
            "or make the log with `topi-intel tune`"
        ) from error


def _is_utf16(data: bytes) -> bool:
    """As Windows PowerShell writes `cat a b > c`."""
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def parse(data: bytes) -> Contents:
    """The records in a file's bytes."""
    if _is_utf16(data):
        data = data.decode("utf-16", errors="replace").encode()
    entries: list[tuple[bytes, Record | None]] = []
    skipped, is_log = [], False
    for number, line in enumerate(data.splitlines(), 1):
        try:
            entries.append((line.strip(), decode(line)))
            continue
        except Error:
            pass
        # A line without its end, torn or not, has the next record joined to it.
        for piece in filter(None, (piece.strip(_NOISE) for piece in _BEFORE_MARK.split(line))):
            try:
                entries.append((piece, decode(piece)))
            except Error as error:
                entries.append((piece, None))
                skipped.append((number, str(error)))
                is_log |= isinstance(error, Foreign) or (len(piece) > 1 and MARK.startswith(piece[: len(MARK)]))
    records = [record for _, record in entries if record is not None]
    return Contents(records, skipped, is_log or bool(records) or not skipped, entries)


def _warn(path: PathLike, skipped: list[tuple[int, str]]) -> None:
    messages = [f"line {number} is skipped: {cause[:300]}" for number, cause in skipped[:_MOST_WARNINGS]]
    if rest := skipped[_MOST_WARNINGS:]:
        messages.append(f"{len(rest)} more lines are skipped, from line {rest[0][0]} to line {rest[-1][0]}")
    for message in messages:
        notices.warn(printable(f"tuning log {_name(path)}: {message}"), TuningLogWarning, stacklevel=3)


def read_whole(path: PathLike) -> Contents:
    """All that is in a log, with no warning."""
    contents = parse(_bytes(path))
    if not contents.is_log:
        raise Error(f"{_name(path)} is not a tuning log, as no line of it is a record; check the path")
    return contents


def read_log(path: PathLike) -> list[Record]:
    """A log's records, with a warning for each line that holds none."""
    contents = parse(_bytes(path))
    _warn(path, contents.skipped)
    return contents.records


def resume_log(path: PathLike) -> list[Record]:
    """The records of a log that is about to grow, which is made if it is missing."""
    name = _name(path)
    append(path, [])
    data = _bytes(path) if os.path.isfile(path) else b""
    contents = parse(data)
    if not contents.is_log:
        raise Error(f"{name} exists and is not a tuning log, so adding to it would damage it; choose another name")
    if _is_utf16(data):
        raise Error(f"the tuning log {name} is in UTF-16, and new records are in UTF-8; save it as UTF-8 first")
    _warn(path, contents.skipped)
    return contents.records


def append(path: PathLike, records: Iterable[Record]) -> None:
    """Add records in one write to the file's end, which the system keeps apart from another writer's."""
    name, data = _name(path), b"".join(map(encode, records))
    try:
        with open(path, "a+b", buffering=0) as file:
            if data and os.fstat(file.fileno()).st_size:
                file.seek(-1, os.SEEK_END)
                data = data if file.read(1) == b"\n" else b"\n" + data
            while data:  # A write that fills the disk is short, and only the next one says why.
                data = data[file.write(data) :]
    except OSError as error:
        raise Error(
            f"cannot write the tuning log {name}: {error.strerror or error}. Any records in it are safe; "
            "make room or choose another path, and tune again to go on from them"
        ) from error
