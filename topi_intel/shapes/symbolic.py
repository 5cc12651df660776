"""Open sizes as TVM's expressions, and back.

In Relax, a size is an int64 formula of the model's own variables. In a kernel it is made of int32 arguments, one for
each open dimension or quotient in the kernel's shapes, since TVM's simplifier is much stronger on plain variables.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import tvm_ffi
from tvm import ir, relax, sym, tirx

from . import sizes
from .sizes import Applied, Atom, OpenSizeError, Size, Symbol

_BINARY: dict[type, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: sizes.smaller,
    tirx.Max: sizes.larger,
}
_ESCAPED = "open_size_"
_APPLIED = {"//": tirx.floordiv, "min": tirx.min, "max": tirx.max}


def _formula(size: int, dtype: str, atom: Callable[[Atom], Any]) -> Any:
    if not isinstance(size, Size):
        return tirx.const(size, dtype)
    terms = (
        functools.reduce(operator.mul, [*map(atom, factors), tirx.const(count, dtype)]) for factors, count in size.terms
    )
    return functools.reduce(operator.add, terms)


def in_relax(size: int) -> Any:
    """A size as Relax has it."""

    def atom(each: Atom) -> Any:
        if isinstance(each, Applied):
            return _APPLIED[each.operation](in_relax(each.first), in_relax(each.second))
        if each.origin is None:
            raise OpenSizeError(f"the open dimension {each.name!r} belongs to no model")
        return each.origin

    return _formula(size, "int64", atom)


def relax_shape(shape: Sequence[int]) -> tuple[Any, ...]:
    """A shape for a Relax type or call, even while a kernel is being defined."""
    return tuple(map(in_relax, shape))


def new_dimension(name: str) -> int:
    """An open dimension with a variable of its own.

    A generic kernel's source spells the variable's name, so that is the user's text escaped to an identifier.
    """
    return size_of(tirx.Var(_ESCAPED + re.sub(r"[^A-Za-z0-9]", lambda c: f"_{ord(c[0]):x}_", name), "int64"), {})


def _dimension_name(variable: ir.Var) -> str:
    name = str(variable.name)
    if not name.startswith(_ESCAPED):
        return name
    return re.sub(r"_([0-9a-f]{1,6})_", lambda code: chr(int(code[1], 16)), name.removeprefix(_ESCAPED))


class KernelSizes:
    """The int32 variables of one kernel."""

    def __init__(self, extents: Iterable[int]) -> None:
        self._own = sizes.atoms_of(*extents)
        self._variables: dict[int, tirx.Var] = {}
        self.meanings: dict[tirx.Var, int] = {}

    def expression(self, size: int) -> Any:
        return _formula(size, "int32", self._atom)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Applied) and atom not in self._own:
            return self._from_own(atom)
        return self.variable(sizes.of_atom(atom))

    def variable(self, size: int) -> tirx.Var:
        if size not in self._variables:
            self._variables[size] = tirx.Var(f"size{len(self._variables)}", "int32")
            self.meanings[self._variables[size]] = size
        return self._variables[size]

    def _from_own(self, atom: Applied) -> Any:
        if atom.operation != "//" or sizes.is_open(atom.second):
            return _APPLIED[atom.operation](self.expression(atom.first), self.expression(atom.second))
        # The normal form merges a count of tiles with the quotient that it counts. This takes them apart again.
        own = [each for each in self._own if isinstance(each, Applied) and each.operation == "//"]
        own = [each for each in own if not sizes.is_open(each.second) and atom.second % each.second == 0]
        own = [each for each in own if (atom.first - each.first) % each.second == 0]
        if inner := max(own, key=lambda each: each.second, default=None):
            dividend = self._atom(inner) + self.expression((atom.first - inner.first) // inner.second)
        else:
            dividend = self.expression(atom.first)
        divisor = atom.second // (inner.second if inner else 1)
        # TVM proves that `(n - 1) // 5 + 1` tiles cover n, but not that `(n + 4) // 5` do.
        return sym.Analyzer().simplify(dividend - divisor) // divisor + 1


_kernel: ContextVar[KernelSizes | None] = ContextVar("kernel", default=None)


@contextlib.contextmanager
def defining(*shapes: Sequence[int]) -> Iterator[KernelSizes]:
    """Meanwhile, sizes are those of a kernel on tensors of these shapes."""
    own = KernelSizes(size for shape in shapes for size in shape)
    token = _kernel.set(own)
    try:
        yield own
    finally:
        _kernel.reset(token)


def expression(size: int) -> Any:
    """A size or a number, for the kernel that is being defined; or else for Relax."""
    kernel = _kernel.get()
    if not isinstance(size, Size):
        return tirx.const(size, "int32")
    return in_relax(size) if kernel is None else kernel.expression(size)


Size.expression = expression


def opaque(size: int) -> Any:
    """An open size as one argument of the kernel that is being defined. TVM then has no formula to prove things of."""
    kernel = _kernel.get()
    return kernel.variable(size) if kernel and isinstance(size, Size) else size


def size_of(expr: Any, meanings: Mapping[tirx.Var, int] | None = None) -> int:
    """The inverse of `expression`. A variable that has no meaning is an open dimension."""
    if isinstance(expr, int | Size):
        return expr
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if meanings is None:
        meanings = kernel.meanings if (kernel := _kernel.get()) else {}
    if isinstance(expr, ir.Var):
        return meanings[expr] if expr in meanings else sizes.of_atom(Symbol(_dimension_name(expr), hash(expr), expr))
    if isinstance(expr, tirx.Cast) and str(expr.value.ty.dtype) in ("int32", "int64"):
        return size_of(expr.value, meanings)
    if type(expr) not in _BINARY:
        raise OpenSizeError(f"the size {expr} is not made of sums, products, quotients and extremes")
    return _BINARY[type(expr)](size_of(expr.a, meanings), size_of(expr.b, meanings))


def extents_of(tensor: Any, meanings: Mapping[tirx.Var, int] | None = None) -> tuple[int, ...]:
    """The shape of a TE tensor or of a buffer."""
    return tuple(size_of(extent, meanings) for extent in tensor.shape)


def is_buffer(param: tirx.Var) -> bool:
    return hasattr(param.ty, "shape")


def size_variables(func: tirx.PrimFunc) -> list[tirx.Var]:
    """The variables that a function's parameters define: its scalars, and those that are a buffer's extent."""
    given = (extent for param in func.params for extent in (param.shape if is_buffer(param) else [param]))
    return list(dict.fromkeys(extent for extent in given if isinstance(extent, ir.Var)))


def sizes_in_call(func: tirx.PrimFunc, call: relax.Call) -> dict[tirx.Var, int]:
    """What each of `size_variables` is in one `call_tir`."""
    if not (variables := size_variables(func)):
        return {}
    results = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
    found: dict[tirx.Var, int] = {}
    for param, given in zip(func.params, [*call.args[1].fields, *results], strict=True):
        kind = given if isinstance(given, ir.Type) else given.ty
        if not is_buffer(param):
            if not isinstance(kind, ir.PrimType) or "int" not in str(kind.dtype):
                raise OpenSizeError(f"the parameter {param.name} is neither a tensor nor a size")
            found[param] = size_of(given, {})
        elif isinstance(getattr(kind, "shape", None), relax.ShapeExpr):
            pairs = zip(param.shape, kind.shape.values, strict=False)
            found |= {own: size_of(size, {}) for own, size in pairs if isinstance(own, ir.Var)}
    if missing := [var for var in variables if var not in found]:
        raise OpenSizeError(f"the size {missing[0].name} does not follow from the model's inputs")
    return {var: found[var] for var in variables}


def with_size_params(func: tirx.PrimFunc, position: int) -> tirx.PrimFunc:
    """The kernel that is being defined, with a scalar parameter for each variable that is no buffer's extent."""
    kernel, used = _kernel.get(), set[tirx.Var]()
    if kernel is None or not kernel.meanings:
        return func
    tvm_ffi.structural_walk([func.body, [param.shape for param in func.params]], [(tirx.Var, used.add)])
    used.difference_update(size_variables(func))
    params = [*func.params[:position], *(var for var in kernel.meanings if var in used), *func.params[position:]]
    return tirx.PrimFunc(params, func.body, func.ret_type, func.attrs)


def size_arguments(func: tirx.PrimFunc) -> list[Any]:
    """What a `call_tir` passes for the parameters that `with_size_params` added."""
    return [in_relax(size_of(param)).astype("int32") for param in func.params if not is_buffer(param)]
