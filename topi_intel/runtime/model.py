"""A compiled model, as users hold it."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import pyopencl as cl

from ..support.files import PathLike
from .archive import read_plan, write_plan
from .devices import Device, find_device
from .executor import Executor
from .launches import Launch, launches_of
from .limits import check_limits
from .plan import Kernel, Plan, Port
from .ports import Inputs


class Model:
    """A compiled model. It touches no device until it first runs, and is safe to call from several threads."""

    def __init__(self, plan: Plan, device: Device | int | str | None = None) -> None:
        self._plan, self._device = plan, device
        self._executor: Executor | None = None
        self._lock = threading.Lock()

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry a launch, in order."""
        return self._plan.kernels

    def launches(self, sizes: Mapping[str, int] | None = None) -> tuple[Launch, ...]:
        """The kernels that a call would run, given the sizes of the open dimensions by name. It needs no device."""
        return launches_of(self._plan, {} if sizes is None else sizes)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Each has a `name`, a `shape` and a `dtype`."""
        return self._plan.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._plan.outputs

    @property
    def target(self) -> str:
        return self._plan.target

    @property
    def device(self) -> Device:
        """The device that the model runs on."""
        return find_device(self._device)

    def prepare(self) -> Executor:
        """Build the kernels and load the weights now, rather than in the first `run`."""
        with self._lock:
            if self._executor is None:
                self._executor = Executor(self._plan, self._device)
            return self._executor

    @property
    def queue(self) -> cl.CommandQueue:
        """The queue that the model runs on. Inputs may be pyopencl arrays made on it."""
        return self.prepare().queue

    def run(self, inputs: Inputs = (), *, on_device: bool = False) -> list[Any]:
        """Take arrays by name or in order; return new arrays in the graph's order.

        With `on_device` they are pyopencl arrays, returned without waiting for the kernels.
        """
        return self.prepare().run(inputs, on_device=on_device)

    def reset(self) -> None:
        """Start the state again: as zeros, and empty along an axis that grows."""
        if self._executor is not None:
            self._executor.reset()

    def save(self, path: PathLike) -> None:
        """Write the model to one file, which `load` runs without TVM or ONNX."""
        write_plan(self._plan, path)

    def __repr__(self) -> str:
        inputs, outputs = ({port.name: port.shape for port in ports} for ports in (self.inputs, self.outputs))
        return f"<Model for {self.target}: {inputs} -> {outputs}, {len(self.kernels)} kernels>"


def load(path: PathLike, device: Device | int | str | None = None) -> Model:
    """Read a model that `Model.save` wrote. A device that is named is checked at once."""
    model = Model(read_plan(path), device)
    if device is not None:
        check_limits(model.plan, model.device)
    return model
