"""The .tpi file: a plan in an uncompressed zip archive.

    plan.json         the format's version, and the plan
    kernels/N.cl      each distinct source
    constants/N.bin   each distinct constant, little-endian; up to version 2, that of buffer N

The archive's comment, which is the end of the file, is the SHA-256 of every byte before it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import weakref
import zipfile
from typing import IO, Any

import msgspec
import numpy as np

from .. import __version__
from ..dtypes import kind_of, teach_numpy
from ..errors import Error
from ..shapes import sizes
from ..shapes.sizes import Need
from ..support.files import PathLike, atomic_open
from .plan import Assign, Block, Check, Copy, Draw, Kernel, Plan, Port, Read, State, Step, View
from .sizing import fields_of
from .steps import computed_names, every_step
from .stored import ConstantPool, Member, StoredConstants

VERSION = 3
_FORMAT = "topi-intel model"
_MANIFEST = "plan.json"
_OUTSIDE = "a tensor lies outside its buffer"
_CHECKSUM_BYTES = 64
_FIRST_STAND_IN = 2**62
_ZIP_HEADER_BYTES = 30
# Less is read at once, so that many small models hold no files open. On Windows, an open file cannot be replaced.
_LEFT_ON_DISK_BYTES = math.inf if os.name == "nt" else 1 << 23


@dataclasses.dataclass(frozen=True)
class _Constant:
    buffer: int
    dtype: str
    shape: tuple[int, ...]
    member: int | None = None


@dataclasses.dataclass(frozen=True)
class _Manifest:
    """A plan whose constants, and whose kernels' sources, are in other members."""

    format: str
    version: int
    written_by: str
    target: str
    extensions: tuple[str, ...]
    buffers: tuple[int, ...]
    constants: tuple[_Constant, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    kernels: tuple[Kernel, ...]
    checks: tuple[Check, ...]
    needs: tuple[Need, ...] = ()
    steps: tuple[Step, ...] = ()
    fallbacks: tuple[_Manifest, ...] = ()
    state: tuple[State, ...] = ()
    zeroed: tuple[int, ...] = ()


def write_plan(plan: Plan, path: PathLike, *, durable: bool = True) -> str:
    """Returns the file's checksum."""
    sources, pool = dict[str, str](), ConstantPool()

    def constant(buffer: int, array: np.ndarray) -> _Constant:
        array = np.asarray(array, array.dtype.newbyteorder("<"), "C")
        return _Constant(buffer, array.dtype.name, array.shape, pool.index(array))

    def manifest(plan: Plan) -> _Manifest:
        for kernel in plan.kernels:
            sources.setdefault(kernel.source, f"kernels/{len(sources)}.cl")
        stored: dict[str, Any] = vars(plan) | {
            "constants": tuple(constant(*each) for each in plan.constants.items()),
            "kernels": tuple(dataclasses.replace(kernel, source=sources[kernel.source]) for kernel in plan.kernels),
            "fallbacks": tuple(map(manifest, plan.fallbacks)),
        }
        return _Manifest(_FORMAT, VERSION, __version__, **stored)

    members: dict[str, Any] = {_MANIFEST: json.dumps(manifest(plan), default=_plain)}
    members |= {name: source for source, name in sources.items()}
    members |= {f"constants/{n}.bin": array.reshape(-1).view(np.uint8).data for n, array in enumerate(pool.arrays)}
    with atomic_open(path, durable=durable) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = bytes(_CHECKSUM_BYTES)
            for name, content in members.items():
                member = zipfile.ZipInfo(name)  # Carries no date, so equal plans give equal files.
                member.external_attr = 0o644 << 16
                archive.writestr(member, content)
        checksum = _checksum(file)
        file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        file.write(checksum)
    return checksum.decode()


def _plain(value: Any) -> Any:
    if sizes.is_open(value):
        return sizes.to_json(value)
    if isinstance(value, msgspec.Struct):
        return {"type": type(value).__name__, **msgspec.structs.asdict(value)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.item() if isinstance(value, np.generic) else dict(value)


def _checksum(file: IO[bytes]) -> bytes:
    digest, left = hashlib.sha256(), file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, 1 << 20))):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()


def is_archive(path: PathLike) -> bool:
    """Whether a file starts as a saved model does, whatever its name."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return _starts_right(file.read(64))
    except OSError:
        return False


def _starts_right(head: bytes) -> bool:
    return head.startswith(b"PK") and head[_ZIP_HEADER_BYTES:].startswith(_MANIFEST.encode())


def read_plan(path: PathLike, checksum: str | None = None) -> Plan:
    """The plan in a file, which must have this checksum if one is given."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a .tpi file, not {type(path).__name__}")
    name = repr(os.fspath(path))
    try:
        with contextlib.ExitStack() as stack:
            plan = _read(stack.enter_context(open(path, "rb")), name, checksum)
            if isinstance(plan.constants, StoredConstants):
                weakref.finalize(plan.constants, stack.pop_all().close)
            return plan
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror or error}; check the path") from error


def _read(file: IO[bytes], name: str, expected: str | None) -> Plan:
    again = "copy it again, or make it anew with `topi-intel compile`"
    head = file.read(64)
    if not head:
        raise Error(f"{name} is empty; {again}")
    if head.startswith(b"version https://git-lfs"):
        raise Error(f"{name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if not head.startswith(b"PK"):
        raise Error(f"{name} is not a saved topi-intel model; `topi-intel compile` makes one from an ONNX file")
    try:
        archive = zipfile.ZipFile(file)
        manifest = json.loads(archive.read(_MANIFEST))
        kind, version = manifest["format"], int(manifest["version"])
    except Exception as error:  # zipfile raises nearly every kind of error on damaged bytes.
        raise Error(f"{name} is cut off, damaged or not a saved model; {again}") from error
    # The version comes first: a later format may be checksummed in another way.
    if kind == _FORMAT and version > VERSION:
        raise Error(
            f"{name} has format version {version}, from a newer topi-intel, and this one reads up to {VERSION}; "
            "upgrade topi-intel, or compile the model again"
        )
    checksum = _checksum(file)
    if checksum != file.read() or expected not in (None, checksum.decode()):
        raise Error(f"{name} has been altered or damaged (its checksum does not match); {again}")
    try:
        _require(kind == _FORMAT and version >= 1, "unknown format")
        plan = _decode(_typed(manifest), archive, name)
        for each in (plan, *plan.fallbacks):
            _validate(each)
    except (LookupError, TypeError, ValueError, msgspec.ValidationError, zipfile.BadZipFile) as error:
        raise Error(f"{name} does not hold a valid model ({error}); {again}") from error
    return plan


def _typed(manifest: Any) -> _Manifest:
    """msgspec checks the types, with a stand-in number in the place of each open size."""
    found: dict[int, int] = {}
    numbers: dict[str, int] = {}

    def numbered(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"sum"}:
            if (text := repr(value)) not in numbers:
                numbers[text] = _FIRST_STAND_IN + len(found)
                found[numbers[text]] = sizes.from_json(value)
            return numbers[text]
        if isinstance(value, dict):
            return {key: own if key in ("workload", "config") else numbered(own) for key, own in value.items()}
        return [*map(numbered, value)] if isinstance(value, list) else value

    def restored(part: Any, used: list[int]) -> Any:
        if type(part) is int and part in found:
            used.append(found[part])
            return found[part]
        if not (fields := fields_of(part)):
            return part
        fields = [restored(each, used) for each in fields]
        return tuple(fields) if isinstance(part, tuple) else type(part)(*fields)

    def checked(typed: _Manifest) -> _Manifest:
        used: list[int] = []
        own = restored(dataclasses.replace(typed, fallbacks=()), used)
        ports = (*own.inputs, *(each.input for each in own.state))
        given = {each.name for port in ports for size in port.shape if (each := sizes.as_symbol(size))}
        given.update(computed_names(own.steps))
        _require(all(each.name in given for each in sizes.symbols_of(*used)), "an open dimension is not an input's")
        return dataclasses.replace(own, fallbacks=tuple(map(checked, typed.fallbacks)))

    is_open = any(isinstance(n, dict) for port in manifest["inputs"] for n in port["shape"])
    if not (is_open or manifest.get("steps") or manifest.get("fallbacks") or manifest.get("state")):
        return msgspec.convert(manifest, _Manifest)
    return checked(msgspec.convert(numbered(manifest), _Manifest))


def _decode(manifest: _Manifest, archive: zipfile.ZipFile, name: str, large: bool | None = None) -> Plan:
    sources = {member: archive.read(member).decode() for member in {kernel.source for kernel in manifest.kernels}}
    members = {
        each.buffer: Member(
            f"constants/{each.buffer if each.member is None else each.member}.bin",
            _numeric(each.dtype).newbyteorder("<"),
            each.shape,
        )
        for each in manifest.constants
    }
    for index, member in members.items():
        whole = min(member.shape, default=0) >= 0 and archive.getinfo(member.name).file_size == member.size
        _require(whole, "a constant is not of its shape's size")
        _require(0 <= index < len(manifest.buffers) and member.size <= manifest.buffers[index], _OUTSIDE)
    _require(all(0 <= index < len(manifest.buffers) for index in manifest.zeroed), _OUTSIDE)
    constants = StoredConstants(archive, members, name)
    if large is None:
        large = sum(member.size for member in members.values()) >= _LEFT_ON_DISK_BYTES

    fields = {field.name: getattr(manifest, field.name) for field in dataclasses.fields(Plan)}
    fields["constants"] = constants if large else dict(constants)
    fields["kernels"] = tuple(dataclasses.replace(k, source=sources[k.source]) for k in manifest.kernels)
    fields["fallbacks"] = tuple(_decode(each, archive, name, large) for each in manifest.fallbacks)
    return Plan(**fields)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _numeric(name: str) -> np.dtype[Any]:
    teach_numpy(name)
    dtype = np.dtype(name)
    _require(kind_of(dtype) in "biuf", f"{name!r} is not a type of number")
    return dtype


def _validate(plan: Plan) -> None:
    def counts(*values: int) -> None:
        _require(not any(sizes.below(value, 0) for value in values), "a size is negative")

    def inside(view: View, needed: int = 0) -> None:
        counts(view.buffer, view.offset, view.size)
        fits = view.buffer < len(plan.buffers) and not sizes.below(plan.buffers[view.buffer], view.offset + view.size)
        _require(fits and not sizes.below(view.size, needed), _OUTSIDE)

    counts(*plan.buffers)
    for each in plan.state:
        same = (len(each.input.shape), each.input.stored) == (len(each.output.shape), each.output.stored)
        _require(same and each.input.view.buffer not in plan.constants, "a state's output cannot replace its input")
    for port in (*plan.all_inputs, *plan.outputs, *(each.output for each in plan.state)):
        counts(*port.shape)
        _numeric(port.dtype)
        inside(port.view, math.prod(port.shape) * _numeric(port.stored).itemsize)
        if port.count:
            _require(0 <= port.count.axis < len(port.shape), "an output is counted along an axis that it lacks")
            inside(port.count.view, np.dtype(np.int32).itemsize)
    for check in plan.checks:
        inside(check.view, np.dtype(np.int32).itemsize)
    for kernel in plan.kernels:
        counts(kernel.flops, *kernel.global_size, *kernel.local_size)
        _require(len(kernel.global_size) == len(kernel.local_size) <= 3, "a kernel's ranges differ in rank")
        for view in kernel.args:
            inside(view)
    for step in every_step(plan.steps):
        if isinstance(step, Block):
            _require(0 <= step.start <= step.stop <= len(plan.kernels), "a step names a kernel that is not there")
            _require(all(index >= 0 and sizes.is_open(plan.buffers[index]) for index, _ in step.buffers), _OUTSIDE)
        elif isinstance(step, Read):
            _require(np.dtype(step.dtype).kind in "biu", "a size is not read from whole numbers")
            inside(step.view, len(step.names) * np.dtype(step.dtype).itemsize)
        elif isinstance(step, Copy):
            inside(step.source)
            inside(step.target)
        elif isinstance(step, Assign):
            _require(len(step.names) == len(step.sizes), "a step has more or fewer names than sizes")
        elif isinstance(step, Draw):
            counts(step.seed or 0)
