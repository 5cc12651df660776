"""Kernels and launches, read out of a scheduled function."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..cache import bypassed
from ..errors import Error
from ..target import Family, tvm_config
from .checks import add_checks
from .lanes import is_call
from .pipeline import finish_kernels, to_kernels
from .prelude import EXTENSIONS


@dataclass(frozen=True)
class Launch:
    """One kernel of a function."""

    name: str
    source: str
    args: tuple[int, ...]
    """Positions among the function's parameters, followed by its workspaces."""
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    extensions: tuple[str, ...]
    faults: tuple[str, ...] | None = None
    """In checked mode, what the values from 1 mean in the int32 that the kernel takes after `args`."""


@dataclass(frozen=True)
class Program:
    """A function as launches in order."""

    launches: tuple[Launch, ...]
    workspaces: tuple[int, ...]
    """Sizes in bytes."""


class Recorded(NamedTuple):
    """A kernel as the code generator got it."""

    name: str
    tir: tirx.PrimFunc


_recorded: ContextVar[list[Recorded] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Recorded]]:
    """Collects the kernels that are lowered meanwhile. Neither a plan nor a cache keeps TIR, and `inspect` shows it."""
    launches: list[Recorded] = []
    token = _recorded.set(launches)
    try:
        with bypassed():
            yield launches
    finally:
        _recorded.reset(token)


def _size(buffer: tirx.Var) -> int:
    return math.prod(map(int, buffer.shape)) * np.dtype(str(buffer.dtype)).itemsize


def _statements(body: tirx.Stmt) -> list[tirx.Stmt]:
    if isinstance(body, tirx.SeqStmt):
        return [statement for part in body.seq for statement in _statements(part)]
    return _statements(body.body) if isinstance(body, tirx.AttrStmt) else [body]


def _slot(data: ir.Expr, slots: dict[tirx.Var, int]) -> int:
    buffers: list[tirx.Var] = []
    tvm_ffi.structural_walk(data, [(tirx.Var, buffers.append)])
    return slots[buffers[-1]]


def _launch(
    kernel: tirx.PrimFunc, name: str, args: Sequence[int], extents: Sequence[ir.Expr], faults: tuple[str, ...] | None
) -> tuple[Launch, tirx.PrimFunc]:
    module = finish_kernels()(tvm.IRModule({name: kernel.with_attr("global_symbol", name)}))
    kernel = module[name]
    source = tvm.get_global_func("target.build.opencl")(module, kernel.attrs["target"]).inspect_source()
    tags = map(str, kernel.attrs["tirx.kernel_launch_params"])
    sizes = {tag: int(sym.Analyzer().simplify(extent)) for tag, extent in zip(tags, extents, strict=True)}
    local = [sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"]
    total = [sizes.get(f"blockIdx.{axis}", 1) * size for axis, size in zip("xyz", local, strict=True)]
    rank = max((axis + 1 for axis, size in enumerate(total) if size > 1), default=1)
    extensions = tuple(map(str, kernel.attrs[EXTENSIONS]))
    return Launch(name, source, tuple(args), tuple(total[:rank]), tuple(local[:rank]), extensions, faults), kernel


def _tagged(launch: Launch) -> Launch:
    """Equal kernels get one name in every model, and so share the driver's binary; others get different ones."""
    name = f"{launch.name}_{hashlib.sha256(launch.source.encode()).hexdigest()[:6]}"
    return dataclasses.replace(launch, name=name, source=re.sub(rf"\b{launch.name}\b", name, launch.source))


def lower(
    func: tirx.PrimFunc,
    name: str,
    family: Family,
    *,
    stages: Sequence[str] = (),
    check: bool = False,
    tagged: bool = False,
) -> Program:
    """Lower a scheduled function of static shape. `stages` name its launches, where it has several.

    With `tagged`, each name ends in a digest of its kernel's code.
    """
    target = tvm.target.Target(tvm_config(family), host="c")
    module = tvm.IRModule({name: func.with_attr("global_symbol", name)})
    module = to_kernels()(tirx.transform.BindTarget(target)(module))

    slots = {param: index for index, param in enumerate(module[name].params)}
    workspaces: list[int] = []
    calls = []
    for statement in _statements(module[name].body):
        if isinstance(statement, tirx.DeclBuffer):
            slots[statement.buffer] = _slot(statement.data, slots)
        elif isinstance(statement, tirx.AllocBuffer):
            slots[statement.buffer] = len(func.params) + len(workspaces)
            workspaces.append(_size(statement.buffer))
        elif isinstance(statement, tirx.Evaluate) and is_call(statement.value, "call_ffi_kernel"):
            calls.append(list(statement.value.args))
        elif not (isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)):
            raise Error(f"{name} needs the host between its kernels, which only tvm.compile supports")

    launches = []
    for index, (symbol, *rest) in enumerate(calls):
        kernel = module[symbol.value]
        count = len(kernel.params)
        title = name if len(calls) == 1 else f"{name}_{stages[index] if stages else index}"
        args, faults = [_slot(data, slots) for data in rest[:count]], None
        if check:
            sizes = [*map(_size, func.params), *workspaces]
            kernel, faults = add_checks(kernel, [sizes[slot] for slot in args])
        launch, finished = _launch(kernel, title, args, rest[count:], faults)
        launches.append(_tagged(launch) if tagged else launch)
        if (recorded := _recorded.get()) is not None:
            recorded.append(Recorded(launches[-1].name, finished))
    return Program(tuple(launches), tuple(workspaces))
