"""One line of a tuning log, in and out. docs/log-format.md describes it."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

import msgspec

from .. import registry
from ..errors import Error
from ..kernels.base import Config
from ..kernels.lookup import config_from_json
from ..workloads import Workload

VERSION: Final = 1
MARK = b'{"topi_intel_log"'
"""How each written record starts, and so where reading can resume after a torn one."""

WRONG = "wrong"
"""The failure of a config that gave a wrong result or wrote outside its buffers."""


@dataclass(frozen=True, slots=True)
class Record:
    """A trial of one config or, if `final`, the decision that a workload should use it."""

    device: str
    """`Device.identity`."""
    target: str
    workload: Workload
    config: Config
    seconds: float | None = None
    """None for a failed trial."""
    failure: str | None = None
    """`build`, `spill`, `crash`, `timeout`, `run` or `wrong`."""
    detail: str | None = None
    date: float = 0.0
    """Seconds since 1970."""
    final: bool = False
    baseline: float | None = None
    """In a decision, the hand-written config's seconds in the same contest."""
    trials: int = 0
    """In a decision, how many configs had been tried."""


class Foreign(Error):
    """A record of another tuner, or of a newer release."""


_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class _Line(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The stored fields. The two objects stay text until `_workload` and `_config`, as most of them repeat."""

    topi_intel_log: Literal[1]
    device: str
    target: str
    workload: msgspec.Raw
    config: msgspec.Raw
    seconds: _Seconds | None = None
    failure: str | None = None
    detail: str | None = None
    final: bool = False
    baseline: _Seconds | None = None
    trials: Annotated[int, msgspec.Meta(ge=0)] = 0
    date: float = 0.0


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


@functools.lru_cache(maxsize=1 << 14)
def _workload(text: bytes, _revision: int) -> Workload:
    return Workload.from_json(_decode_object(text))


@functools.lru_cache(maxsize=1 << 14)
def _config(text: bytes, _revision: int) -> Config:
    return config_from_json(_decode_object(text))


def encode(record: Record) -> bytes:
    """The record's line, with its line end."""
    fields = {name: getattr(record, name) for name in Record.__dataclass_fields__}
    fields |= {name: msgspec.Raw(msgspec.json.encode(fields[name].to_json())) for name in ("workload", "config")}
    return msgspec.json.encode(_Line(topi_intel_log=VERSION, **fields)) + b"\n"


def decode(text: bytes) -> Record:
    """The record in a line. An `Error` says why there is none."""
    try:
        line = _decode_line(text)
        revision = registry.revision()
        workload, config = _workload(bytes(line.workload), revision), _config(bytes(line.config), revision)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise _diagnosis(text, error) from None
    if (line.seconds is None) == (line.failure is None) or (line.final and line.seconds is None):
        raise Error("a record needs either seconds or, for a failed trial, a failure")
    outcome = line.seconds, line.failure, line.detail
    return Record(
        line.device, line.target, workload, config, *outcome, line.date, line.final, line.baseline, line.trials
    )


def _diagnosis(text: bytes, error: Exception) -> Error:
    try:
        content = json.loads(text.decode())
    except UnicodeDecodeError:
        return Error("it is not UTF-8 text")
    except (ValueError, RecursionError):
        return Error("it is cut off, or is not JSON")
    if isinstance(content, dict) and "topi_intel_log" in content:
        version = content["topi_intel_log"]
        if type(version) is int and version > VERSION:
            return Foreign(
                f"it has format version {version}, and this release reads up to {VERSION}; upgrade topi-intel"
            )
        return Error(f"it is not a valid record ({error})")
    again = "whose schedules do not carry over; make a new log with `topi-intel tune`"
    if isinstance(content, dict) and ({"input", "result"} <= content.keys() or {"i", "r"} <= content.keys()):
        return Foreign(f"it is from AutoTVM or its auto-scheduler, {again}")
    if isinstance(content, list) and [type(part) for part in content] in ([int, list], [str, str]):
        return Foreign(f"it is from MetaSchedule, {again}")
    return Error("it is not a topi-intel record")
