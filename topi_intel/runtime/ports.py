"""Checking what a caller passes for a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pyopencl.array import Array

from ..dtypes import kind_of
from ..errors import Error
from ..support.tensors import is_tensor, to_array
from ..support.text import axes_advice
from .plan import Port
from .sizing import SizeError, example_ports, values_of

Inputs = Mapping[str, Any] | Sequence[Any] | np.ndarray
"""Arrays by name, arrays in order, or the one array of a model with one input."""
HALF_ADVICE = 'outside float16\'s range of ±65504; rescale it, or run a float32 model with precision "float32"'


def bind(ports: Sequence[Port], inputs: Inputs) -> list[Any]:
    """One contiguous array a port, of the type that the device stores. pyopencl arrays stay as they are."""
    return [_convert(port, value) for port, value in zip(ports, _in_order(ports, inputs), strict=True)]


def arrays_of(ports: Sequence[Port], inputs: Inputs) -> list[Any]:
    """One array a port, of any shape and type."""
    return list(map(_as_array, ports, _in_order(ports, inputs)))


def sizes_of(ports: Sequence[Port], inputs: Inputs) -> dict[str, int]:
    """The open dimensions, as the inputs have them."""
    return values_of(ports, [array.shape for array in arrays_of(ports, inputs)])


def _as_array(port: Port, value: Any) -> Any:
    try:
        return value if isinstance(value, Array) else to_array(value) if is_tensor(value) else np.asarray(value)
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input {port.name!r} is not an array ({error}); {_expected([port])}") from error


def _expected(ports: Sequence[Port]) -> str:
    return "the model takes " + (", ".join(f"{p.name!r} ({p.dtype}, shape {p.shape})" for p in ports) or "no input")


def _in_order(ports: Sequence[Port], inputs: Inputs) -> Sequence[Any]:
    if isinstance(inputs, Mapping):
        names = dict.fromkeys(port.name for port in ports)
        faults = [f"unknown input {name!r}" for name in inputs if name not in names]
        faults += [f"missing input {name!r}" for name in names if name not in inputs]
        if faults:
            raise Error(f"{', '.join(faults)}; {_expected(ports)}")
        return [inputs[name] for name in names]
    values = [inputs] if isinstance(inputs, np.ndarray | Array) else inputs
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise Error(f"inputs must be a dict or a list of arrays, not {type(inputs).__name__}; {_expected(ports)}")
    if len(values) != len(ports):
        raise Error(f"got {len(values)} input{'s' * (len(values) != 1)}; {_expected(ports)}")
    return values


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    if shape != port.shape:
        advice = axes_advice(shape, port.shape) or "pass that shape, or compile again if the model allows this one"
        raise SizeError(f"input {port.name!r} has shape {shape}, but the model was compiled for {port.shape}; {advice}")


def check_on_device(port: Port) -> None:
    """Refuse a port that only the host can convert."""
    if port.dtype != port.stored:
        raise Error(
            f"{port.name!r} is {port.dtype}, which this device cannot convert to or from the {port.stored} that the "
            f"model computes in; use numpy arrays, or export the model with {port.stored}"
        )


def _convert(port: Port, value: Any) -> Any:
    if isinstance(value, Array):
        _check_shape(port, value.shape)
        check_on_device(port)
        if value.dtype != port.dtype:
            raise Error(f"input {port.name!r} is a pyopencl array of {value.dtype}; {_expected([port])}")
        if value.size and not value.flags.c_contiguous:
            raise Error(f"input {port.name!r} is a pyopencl array with gaps or in another order; pass one in C order")
        return value
    array = _as_array(port, value)
    if kind_of(array.dtype) not in "biuf":
        raise Error(f"input {port.name!r} holds {array.dtype}, not real numbers; {_expected([port])}")
    _check_shape(port, array.shape)
    for dtype in (port.dtype, port.stored):
        if array.dtype != dtype:
            array = _cast(port, array, np.dtype(dtype))
    for allowed in port.ranges if array.size else ():
        for extreme in (int(array.min()), int(array.max())):
            if not allowed.low <= extreme < allowed.high:
                raise Error(f"{allowed.message}; input {port.name!r} holds {extreme}")
    return np.asarray(array, order="C")


def filled(array: np.ndarray, axis: int, count: int) -> np.ndarray:
    """The part of an output that a run has filled, as a new array."""
    return array[(slice(None),) * axis + (slice(count),)].copy()


def _cast(port: Port, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Floats round to the nearest float. Any other conversion must keep every value."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        if kind_of(array.dtype) == kind_of(dtype) == "f":
            if dtype == np.float16 and _overflows(array, cast):
                raise Error(
                    f"input {port.name!r} holds {array[np.isinf(cast) & np.isfinite(array)][0]:.3g}, {HALF_ADVICE}"
                )
            return cast
        # The way back alone would miss -1 wrapping to an unsigned value and back again.
        changed = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if changed.any():
        raise Error(
            f"input {port.name!r} holds {array[changed][0]}, which is out of range for {dtype} or not exact in it; "
            f"pass values that {dtype} can hold"
        )
    return cast


def _overflows(array: np.ndarray, half: np.ndarray) -> bool:
    """The first test spares most runs a pass over float16, which numpy emulates."""
    if -65504 <= array.min(initial=0) and array.max(initial=0) <= 65504:
        return False
    return bool((np.isinf(half) & np.isfinite(array)).any())


def sample_inputs(ports: Sequence[Port], seed: int = 0) -> dict[str, np.ndarray]:
    """Seeded normal values. Integers may be indices, so they are zero. Open dimensions get usual sizes."""
    rng = np.random.default_rng(seed)

    def sample(port: Port) -> np.ndarray:
        if kind_of(port.dtype) != "f":
            return np.zeros(port.shape, port.dtype)
        return rng.standard_normal(port.shape, np.float32).astype(port.dtype, copy=False)

    return {port.name: sample(port) for port in example_ports(ports)}
