"""Kernels and launches, read out of a scheduled function."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..errors import Error
from ..ir import OVERWRITES
from ..shapes.sizes import is_open, symbol, to_json
from ..shapes.symbolic import extents_of, is_buffer, size_of, size_variables
from ..support.cache import bypassed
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
    global_size: tuple[Any, ...]
    local_size: tuple[int, ...]
    extensions: tuple[str, ...]
    faults: tuple[str, ...] | None = None
    """In checked mode, what the values from 1 mean in the int32 that the kernel takes after `args`."""
    sizes: tuple[Any, ...] = ()
    """The int32 arguments that come last."""


@dataclass(frozen=True)
class Program:
    """A function as launches in order. Sizes are in JSON; the open dimension "n" is its nth of `size_variables`."""

    launches: tuple[Launch, ...]
    workspaces: tuple[Any, ...]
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


def _size(buffer: tirx.Var, meanings: Mapping[tirx.Var, int]) -> int:
    return math.prod(extents_of(buffer, meanings)) * np.dtype(str(buffer.dtype)).itemsize


def _statements(body: tirx.Stmt) -> list[tirx.Stmt]:
    if isinstance(body, tirx.SeqStmt):
        return [statement for part in body.seq for statement in _statements(part)]
    return _statements(body.body) if isinstance(body, tirx.AttrStmt) else [body]


def _slot(data: ir.Expr, slots: dict[tirx.Var, int]) -> int:
    buffers: list[tirx.Var] = []
    tvm_ffi.structural_walk(data, [(tirx.Var, buffers.append)])
    return slots[buffers[-1]]


def _launch(
    kernel: tirx.PrimFunc, name: str, args: Sequence[int], extents: Sequence[int], faults: tuple[str, ...] | None
) -> tuple[Launch, tirx.PrimFunc]:
    module = finish_kernels()(tvm.IRModule({name: kernel.with_attr("global_symbol", name)}))
    kernel = module[name]
    source = tvm.get_global_func("target.build.opencl")(module, kernel.attrs["target"]).inspect_source()
    tags = map(str, kernel.attrs["tirx.kernel_launch_params"])
    sizes = dict(zip(tags, extents, strict=True))
    local = [int(sizes.get(f"threadIdx.{axis}", 1)) for axis in "xyz"]
    total = [sizes.get(f"blockIdx.{axis}", 1) * size for axis, size in zip("xyz", local, strict=True)]
    rank = max((axis + 1 for axis, size in enumerate(total) if size != 1), default=1)
    extensions = tuple(map(str, kernel.attrs[EXTENSIONS]))
    return Launch(
        name, source, tuple(args), tuple(map(to_json, total[:rank])), tuple(local[:rank]), extensions, faults
    ), kernel


def _sizes_last(kernel: tirx.PrimFunc, scalars: Sequence[tirx.Var]) -> tirx.PrimFunc:
    """The kernel with its scalars after its buffers, each as an int32."""
    if not scalars:
        return kernel
    narrow = {var: tirx.Var(var.name, "int32") for var in scalars if str(var.ty.dtype) != "int32"}
    binds = [tirx.Bind(var, given.astype(str(var.ty.dtype))) for var, given in narrow.items()]
    params = [*(param for param in kernel.params if param not in set(scalars)), *(narrow.get(v, v) for v in scalars)]
    return tirx.PrimFunc(
        params, tirx.SeqStmt([*binds, kernel.body]) if binds else kernel.body, kernel.ret_type, kernel.attrs
    )


def _checked(
    kernel: tirx.PrimFunc, lengths: Mapping[tirx.Var, int], scalars: dict[tirx.Var, int]
) -> tuple[tirx.PrimFunc, tuple[str, ...]]:
    """`add_checks`. Each open length of a buffer becomes one more of `scalars`, in units that an int32 can count."""
    known: dict[tirx.Var, Any] = dict(lengths)
    for buffer, length in lengths.items():
        if is_open(length):
            count, unit = tirx.Var("length", "int32"), next(unit for unit in (8, 4, 2, 1) if length % unit == 0)
            scalars[count], known[buffer] = length // unit, count.astype("int64") * unit
    return add_checks(kernel, known)


def _aliasing(launch: Launch, slots: set[int]) -> Launch:
    """The launch without `restrict` on these arguments, if it has them all: they may be the same memory."""
    if not slots <= set(launch.args):
        return launch
    shared = {position for position, slot in enumerate(launch.args) if slot in slots}

    def signature(match: re.Match[str]) -> str:
        params = enumerate(match[2].split(", "))
        return match[1] + ", ".join(each.replace(" restrict ", " ") if n in shared else each for n, each in params)

    return dataclasses.replace(launch, source=re.sub(rf"(void {launch.name}\()([^)]*)", signature, launch.source))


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
    """Lower a scheduled function. `stages` name its launches, where it has several.

    With `tagged`, each name ends in a digest of its kernel's code.
    """
    target = tvm.target.Target(tvm_config(family), host="c")
    module = tvm.IRModule({name: func.with_attr("global_symbol", name)})
    module = to_kernels()(tirx.transform.BindTarget(target)(module))

    meanings = {var: symbol(str(index)) for index, var in enumerate(size_variables(module[name]))}
    slots = {param: index for index, param in enumerate(filter(is_buffer, module[name].params))}
    lengths, given = [_size(param, meanings) for param in slots], len(slots)
    calls = []
    for statement in _statements(module[name].body):
        if isinstance(statement, tirx.DeclBuffer):
            slots[statement.buffer] = _slot(statement.data, slots)
        elif isinstance(statement, tirx.AllocBuffer):
            slots[statement.buffer] = len(lengths)
            lengths.append(_size(statement.buffer, meanings))
        elif isinstance(statement, tirx.Evaluate) and is_call(statement.value, "call_ffi_kernel"):
            calls.append(list(statement.value.args))
        elif not (isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)):
            raise Error(f"{name} needs the host between its kernels, which only tvm.compile supports")

    launches = []
    for index, (callee, *rest) in enumerate(calls):
        kernel = module[callee.value]
        passed = dict(zip(kernel.params, rest, strict=False))
        scalars = {var: size_of(arg, meanings) for var, arg in passed.items() if isinstance(var.ty, ir.PrimType)}
        buffers = {var: _slot(data, slots) for var, data in passed.items() if var not in scalars}
        extents = [size_of(sym.Analyzer().simplify(extent), meanings) for extent in rest[len(passed) :]]
        title = name if len(calls) == 1 else f"{name}_{stages[index] if stages else index}"
        faults = None
        if check:
            kernel, faults = _checked(kernel, {var: lengths[slot] for var, slot in buffers.items()}, scalars)
        launch, finished = _launch(_sizes_last(kernel, list(scalars)), title, list(buffers.values()), extents, faults)
        launch = dataclasses.replace(launch, sizes=tuple(map(to_json, scalars.values())))
        if OVERWRITES in func.attrs:
            launch = _aliasing(launch, {int(func.attrs[OVERWRITES][0]), given - 1})
        launches.append(_tagged(launch) if tagged else launch)
        if (recorded := _recorded.get()) is not None:
            recorded.append(Recorded(launches[-1].name, finished))
    return Program(tuple(launches), tuple(map(to_json, lengths[given:])))
