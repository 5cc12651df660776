"""Runs an imported network on the host, given a way to run one Relax function."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tvm

from ..errors import Error
from ..frontend import Network
from ..frontend.program import Program
from ..ir import dtype_of, static_shape
from ..runtime.plan import Copy, Draw, Read
from ..runtime.sizing import SizeError, sizer, values_of
from ..runtime.steps import Walker, every_step, values_read
from ..shapes.sizes import at

Build = Callable[[tvm.IRModule], Callable[[Sequence[np.ndarray]], list[np.ndarray]]]


def interpret(network: Network, inputs: Sequence[np.ndarray], build: Build) -> list[np.ndarray]:
    """The outputs of the first of its forms that takes the inputs."""
    if network.program is None:
        return build(network.module)(inputs)
    try:
        return _run(network.program, inputs, functools.cache(build))
    except SizeError:
        for fallback in network.fallbacks:
            with contextlib.suppress(SizeError):
                return interpret(fallback, inputs, build)
        raise


def _run(program: Program, inputs: Sequence[np.ndarray], build: Build) -> list[np.ndarray]:
    if any(isinstance(step, Draw) and step.seed is None for step in every_step(program.steps)):
        raise Error("the model draws random numbers with no seed, so no reference can give the same; leave out --check")
    values = values_of(program.inputs, [array.shape for array in inputs])
    pairs = zip(program.inputs, inputs, strict=True)
    slots = {port.view.buffer: np.asarray(array, port.stored).tobytes() for port, array in pairs}
    for step in Walker().walk(program.steps, values):
        if isinstance(step, Read):
            values |= values_read(step, np.frombuffer(slots[step.view.buffer], step.dtype))
        elif isinstance(step, Copy):
            slots[step.target.buffer] = (
                slots.get(step.target.buffer, b"")[: step.target.offset] + slots[step.source.buffer]
            )
        elif step.module is not None:
            given = [b""] * len(step.symbols) + [slots.get(slot, b"") for slot in step.inputs]
            arrays = [
                np.frombuffer(data, dtype_of(param)).reshape([at(size, values) for size in static_shape(param)])
                for data, param in zip(given, step.module["main"].params, strict=True)
            ]
            slots.update(zip(step.outputs, (result.tobytes() for result in build(step.module)(arrays)), strict=True))
    ports = sizer(program.outputs)(values)
    return [np.frombuffer(slots.get(port.view.buffer, b""), port.stored).reshape(port.shape) for port in ports]
