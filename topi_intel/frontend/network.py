"""What the frontend gives the compiler, and the limits that every source is held to."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from ..dtypes import DTYPES as DTYPES
from ..dtypes import FLOAT8S
from ..errors import Error
from ..ir import Shape, check_size, constant, static_shape
from ..shapes.sizes import Need
from .program import Program


@dataclass(frozen=True)
class Signature:
    """An input or output under the user's name and type."""

    name: str
    dtype: str


@dataclass(frozen=True)
class Network:
    """`module["main"]` has known shapes and one parameter an input, and returns a tensor or a flat tuple.

    A model that reads sizes from the device, branches or loops has a `program` instead, and an empty module.
    """

    module: tvm.IRModule
    inputs: tuple[Signature, ...]
    outputs: tuple[Signature, ...]
    needs: tuple[Need, ...] = ()
    """What the inputs' open dimensions must meet."""
    program: Program | None = None
    fallbacks: tuple["Network", ...] = ()
    """Its forms for the rare sizes that this one refuses."""
    state: tuple[tuple[int, int], ...] = ()
    """The positions of each input that is state, and of the output that replaces it."""
    in_bfloat16: bool = False
    """Whether its products are written in bfloat16, and so may run in it."""

    @property
    def shapes(self) -> list[Shape]:
        """Of the inputs."""
        if self.program is not None:
            return [port.shape for port in self.program.inputs]
        return [static_shape(param) for param in self.module["main"].params]


_AS_FLOAT32: ContextVar[tuple[str, ...]] = ContextVar("as_float32", default=("float64",))


@contextlib.contextmanager
def without_halves() -> Iterator[None]:
    """Import float16 as float32, as float64 always is."""
    token = _AS_FLOAT32.set(("float64", "float16"))
    try:
        yield
    finally:
        _AS_FLOAT32.reset(token)


def device_dtype(dtype: object, what: str) -> str:
    """The type that a tensor has in kernels. Most Intel GPUs have no float64."""
    if str(dtype) in FLOAT8S:
        return "float32"
    if str(dtype) not in DTYPES:
        name = "string" if str(dtype) == "object" else dtype
        raise Error(f"{what} has the type {name}; use float32, float16, bfloat16, float64, an integer type or bool")
    return "float32" if str(dtype) in _AS_FLOAT32.get() else str(dtype)


def device_constant(array: np.ndarray, what: str = "a constant") -> relax.Expr:
    """An array of the model's as a constant, in the type that it has in kernels."""
    dtype = device_dtype(array.dtype, what)
    check_size(array.shape, what)
    with np.errstate(over="ignore"):
        return constant(np.asarray(array, dtype))
