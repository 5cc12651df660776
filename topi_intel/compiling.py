"""`topi_intel.compile`: the cache of whole models, in front of the compiler. A hit imports neither TVM nor ONNX."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from . import notices, registry
from .errors import Error
from .runtime import Device, Model, Plan, check_limits, find_device
from .runtime.archive import read_plan, write_plan
from .runtime.programs import Builders
from .support.cache import MODELS, is_bypassed, key_of
from .support.files import PathLike
from .support.tensors import is_program
from .support.versions import compiler_version, file_digest, file_state, module_roots, source_version
from .target import Family, family_of

if TYPE_CHECKING:
    from .graph.fusion.single import Epilogue
    from .kernels.base import Config

_LARGE_FILE = 1 << 22
"""Bytes from which on a model is sure to keep the builders busy."""


def is_onnx(source: Any) -> bool:
    """Whether a source is a file, a built-in network, an ONNX model or a PyTorch program, told without imports."""
    return isinstance(source, str | os.PathLike) or hasattr(source, "opset_import") or is_program(source)


def read_once(source: Any) -> Any:
    """A source that is cheap to load again: a PyTorch program keeps its ONNX form."""
    if not is_program(source):
        return source
    from .pytorch.program import Program

    return Program.of(source)


def compile(
    source: Any,
    *,
    target: Any = None,
    device: Device | int | str | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dimensions: Mapping[str, int] | None = None,
    precision: str = "float32",
    tuning_log: PathLike | None = None,
    config: Config | Mapping[str, Any] | None = None,
    epilogue: Epilogue | None = None,
    untuned: bool = False,
    check: bool = False,
    params: Any = None,
    function: str | None = None,
    state: Mapping[str, str] | None = None,
) -> Model:
    """Compile an ONNX file or model, an exported PyTorch program, a Relax module, a built-in network or a workload.

    `config` and `epilogue` are for a workload. `untuned` leaves out the shipped tuning logs.
    With `check`, kernels test every access as they run, slowly, and a run that breaks a rule raises.
    For a Relax module, `function` names the one to compile, and `params` are its weights, as a list or by name.
    For ONNX, `params` fixes inputs' values by name. `dimensions` fixes open dimensions by name, in every input.
    `state` maps an input to the output that replaces it after each call; both then stay on the device.
    """
    options: dict[str, Any] = dict(input_shapes=input_shapes, precision=precision, untuned=untuned, check=check)
    options |= dict(tuning_log=tuning_log, config=config, epilogue=epilogue, dimensions=dimensions, state=state)
    source = read_once(source)
    named = isinstance(source, str | os.PathLike)
    if is_onnx(source) and function is None:
        options["params"] = params
    else:
        from .frontend.exported import with_weights

        source = with_weights(source, params, function)
    states = {os.fspath(path): file_state(path) for path in (source, tuning_log) if isinstance(path, str | os.PathLike)}
    with ThreadPoolExecutor(1) as thread:  # Reading a large file takes as long as loading the drivers.
        digest = thread.submit(_digest, source) if is_onnx(source) else None
        found = find_device(device) if target is None or device is not None else None
    family = found.family if found and target is None else family_of(target)
    key = None if digest is None else _key(source, digest.result(), family, found, options)
    if key is not None and (plan := _recall(key)) is not None:
        if found is not None:
            check_limits(plan, found)
        return Model(plan, found)
    listening = contextlib.nullcontext(notices.Transcript()) if key is None else notices.transcribing()
    with _builders(source, found) as builders, listening as transcript:
        from . import api

        model = api.compile(source, target=family, device=found, builders=builders, **options)
        transcript.states |= states
        unchanged = digest and key == _key(
            source, file_digest(source) if named else digest.result(), family, found, options
        )
        if not (key and unchanged and transcript.files_untouched()):
            return model
        return Model(_remember(key, model.plan, transcript), found)


@contextlib.contextmanager
def _builders(source: Any, device: Device | None) -> Iterator[Builders | None]:
    if device is None:
        yield None
        return
    builders = Builders(device)
    try:
        if isinstance(source, str | os.PathLike) and os.path.isfile(source) and os.stat(source).st_size > _LARGE_FILE:
            builders.start()
        yield builders
    finally:
        builders.leave()


def _digest(source: Any) -> str | None:
    """Of a model's graph and weights."""
    if isinstance(source, str | os.PathLike):
        return file_digest(source)
    if is_program(source):
        return source.digest  # type: ignore[no-any-return]
    try:
        return hashlib.sha256(source.SerializeToString()).hexdigest()
    except Exception:  # Past 2 GB, each implementation of Protocol Buffers raises an error of its own.
        return None


def _location(source: PathLike, digest: str | None) -> list[str | None]:
    """The folder is where external data is looked for. A name with no file may be a built-in network's."""
    name = os.fspath(source) if isinstance(source, str) else os.path.abspath(source)
    return [name, digest, os.path.abspath(source), os.path.realpath(source)] if os.path.exists(source) else [name]


def _plain(value: Any) -> Any:
    """Shapes and values as they may be given. Anything else raises TypeError, and is left for the compiler to judge."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    return value.tolist() if hasattr(value, "tolist") else operator.index(value)


def _log_version(path: Any) -> list[str | None]:
    """The log's name, which messages hold, and its digest."""
    if path is not None:
        return [os.fspath(path), file_digest(path)]
    # Whoever is inside `use_log` has imported its module.
    in_use = getattr(sys.modules.get(f"{__package__}.choices.tuned"), "log_in_use", lambda: None)()
    return [] if in_use is None else [in_use.name, in_use.digest]


def _additions_version() -> list[str | None]:
    """The installed operator packages. What a script registers has no files that could be compared."""
    entries = sorted(importlib.metadata.entry_points(group=registry.ENTRY_POINTS), key=lambda entry: entry.value)
    packages = {entry.module.partition(".")[0] for entry in entries}
    if not registry.contributors() <= packages:
        return [None]
    return [part for entry in entries for part in (entry.value, source_version(module_roots(entry.module)))]


def _key(
    source: Any, digest: str | None, family: Family, device: Device | None, options: Mapping[str, Any]
) -> str | None:
    """None where something that the result depends on cannot be pinned down."""
    if is_bypassed() or options["config"] is not None or options["epilogue"] is not None:
        return None
    try:
        model = _location(source, digest) if isinstance(source, str | os.PathLike) else [digest]
        settings = json.dumps([family.to_json(), {**options, "tuning_log": None}], default=_plain)
        parts = [compiler_version(), *model, settings, *_log_version(options["tuning_log"]), *_additions_version()]
    except (TypeError, ValueError, OSError):
        return None
    return None if None in parts else key_of(device.identity if device else "", *map(str, parts))


def _recall(key: str) -> Plan | None:
    stored = MODELS.read(key)
    if stored is None:
        return None
    checksum, transcript = msgspec.json.decode(stored, type=tuple[str, notices.Transcript])
    path = MODELS.find(key_of(key, "plan"))
    if path is None or not transcript.files_match():
        return None
    try:
        plan = read_plan(path, checksum)
    except Error:
        return None
    for notice in transcript.notices:
        notice.give(stacklevel=3)
    return plan


def _remember(key: str, plan: Plan, transcript: notices.Transcript) -> Plan:
    """Store a plan. Returns it with its weights on disk, if that has worked."""
    size = sum(array.nbytes for array in plan.constants.values()) + sum(len(k.source) for k in plan.kernels) + 1
    with MODELS.adding(key_of(key, "plan"), size) as path:
        if path:
            checksum = write_plan(plan, path, durable=False)
            plan = read_plan(path, checksum)
            with contextlib.suppress(UnicodeError):  # A path that is not text.
                MODELS.write(key, msgspec.json.encode((checksum, transcript)))
    return plan
