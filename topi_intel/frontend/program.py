"""A model that is more than one straight list of operators: Relax functions, and the steps between them."""

from dataclasses import dataclass
from typing import Any

import tvm

from ..runtime.plan import Port
from ..shapes.sizes import Need, Symbol


@dataclass(frozen=True)
class Part:
    """Operators that run one after another, with no word from the host. It becomes a plan's `Block`."""

    module: tvm.IRModule | None
    """None if it computes nothing. `main` takes an empty tensor (0, size) for each of `symbols`, then the inputs."""
    symbols: tuple[Symbol, ...]
    inputs: tuple[int, ...]
    """The slots that it reads."""
    outputs: tuple[int, ...]
    """The slots that it writes, one for each result."""
    needs: tuple[Need, ...]


@dataclass(frozen=True)
class Program:
    """A plan before its parts are compiled. Tensors pass between steps in slots, which become its first buffers."""

    slots: tuple[int, ...]
    """Sizes in bytes."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Any, ...]
    """Those of a plan, with a `Part` for each block."""
