"""Chains of layers that one kernel can run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import registry
from ..errors import Error
from ..shapes.sizes import Need
from .base import FLOATS, IMAGE, Shape, Sizes, Slot, Workload
from .convolution import Conv2d
from .draws import CHANNELS, Draw
from .elementwise import Elementwise
from .matrices import Dense
from .pooling import GlobalPool, Pool2d


@dataclass(frozen=True)
class Composite(Workload):
    """Layers of which each reads the result of the one before. Its inputs are the data and their weights.

    As with any workload, the epilogues are no part of it. In a network, each layer keeps its own.
    """

    _open = IMAGE

    def layers(self) -> dict[str, Workload]:
        """The layers in order, each by the name of its input of weights."""
        raise NotImplementedError

    @classmethod
    def resembling(cls, parts: Sequence[Any]) -> Composite | None:
        """The composite that these layers would be, if they are one. `composite_of` makes sure."""
        raise NotImplementedError

    def parts(self) -> tuple[Workload, ...]:
        """The workloads that compute the same, a launch or more each."""
        return tuple(_layers(self).values())

    def part(self, name: str) -> Any:
        """One of `layers`, or None."""
        return _layers(self).get(name)

    def _check_layers(self) -> None:
        self._one_of("dtype", FLOATS)
        self._require(len(self.layers()) > 1, "it needs at least two layers")

    @property
    def slots(self) -> tuple[Slot, ...]:
        weighted = ((name, part.slots[1]) for name, part in _layers(self).items() if len(part.slots) > 1)
        data = Slot("data", self.data, self.dtype, through="pixels")
        return data, *(Slot(name, slot.shape, slot.dtype, "weight") for name, slot in weighted)

    @property
    def output(self) -> Shape:
        return self.parts()[-1].output

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts())

    def needs(self) -> list[Need]:
        return [need for part in self.parts() for need in part.needs()]

    def reference(self, data: np.ndarray, **weights: np.ndarray) -> Any:
        for name, part in _layers(self).items():
            data = part.reference(data, *[weights[name]] if name in weights else [])
        return data

    def _sample(self, slot: Slot, rng: np.random.Generator) -> np.ndarray:
        part = self.part(slot.name)
        return super()._sample(slot, rng) if part is None else part._sample(part.slots[1], rng)


@functools.lru_cache(1024)  # Choosing a config asks for them thousands of times.
def _layers(composite: Composite) -> dict[str, Workload]:
    return composite.layers()


def composite_of(parts: Sequence[Workload]) -> Composite | None:
    """The composite whose `parts` are just these."""
    for kind in map(registry.workload, registry.operator_names()):
        if kind is not None and issubclass(kind, Composite):
            with contextlib.suppress(Error):
                if (found := kind.resembling(parts)) is not None and found.parts() == tuple(parts):
                    return found
    return None


@dataclass(frozen=True)
class InvertedResidual(Composite):
    """An expanding convolution, a depthwise one and a 1×1 projection; or what a squeeze-and-excitation leaves of them.

    Before an excitation there is no projection, and after one there is only its scaling, as an elementwise layer.
    """

    operator = "inverted_residual"
    _unwritten: ClassVar[tuple[str, ...]] = ("expansion", "kernel", "outputs")
    data: Shape
    expansion: Shape = ()
    """The first layer's weights, as in `Conv2d`; or nothing."""
    kernel: Sizes = ()
    """The depthwise window; or nothing, for an elementwise layer."""
    outputs: int = 0
    """Channels of the projection; or 0."""
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1
    expansion_stride: Sizes = 1
    expansion_padding: Sizes = 0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._window()
        self._numbers("expansion", 4 if np.size(self.expansion) else 0)
        self._numbers("kernel", 2 if np.size(self.kernel) else 0, spread=True)
        self._numbers("expansion_stride", 2, spread=True)
        self._numbers("expansion_padding", 4, least=0, spread=True)
        whole = isinstance(self.outputs, int | np.integer) and self.outputs >= 0
        self._require(whole, f"outputs must be a whole number, not {self.outputs!r}")
        object.__setattr__(self, "outputs", int(self.outputs))
        self._require(bool(self.kernel or not self.expansion), "an expansion needs a depthwise kernel after it")
        self._check_layers()

    def layers(self) -> dict[str, Workload]:
        layers: dict[str, Workload] = {}
        shape, dtype = self.data, self.dtype
        if self.expansion:
            layers["expansion"] = Conv2d(
                shape, self.expansion, self.expansion_stride, self.expansion_padding, dtype=dtype
            )
            shape = layers["expansion"].output
        if self.kernel:
            window = self.stride, self.padding, self.dilation
            layers["depthwise"] = Conv2d(shape, (shape[1], 1, *self.kernel), *window, shape[1], dtype)
            shape = layers["depthwise"].output
        else:
            layers["elementwise"] = Elementwise(shape, True, dtype)
        if self.outputs:
            layers["projection"] = Conv2d(shape, (self.outputs, shape[1], 1, 1), dtype=dtype)
        return layers

    @classmethod
    def resembling(cls, parts: Sequence[Any]) -> Composite | None:
        first, *rest = parts
        if not isinstance(first, Conv2d | Elementwise) or not all(isinstance(part, Conv2d) for part in rest):
            return None
        if isinstance(first, Elementwise):
            return cls(first.data, outputs=rest[0].weight[0], dtype=first.dtype)
        fields: dict[str, Any] = {}
        if first.groups == 1:
            fields = dict(expansion=first.weight, expansion_stride=first.stride, expansion_padding=first.padding)
        depthwise, *projection = rest if fields else parts
        fields |= {name: getattr(depthwise, name) for name in ("kernel", "stride", "padding", "dilation")}
        return cls(first.data, outputs=projection[0].weight[0] if projection else 0, dtype=first.dtype, **fields)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        inputs, hidden, outputs = (draw.one(*CHANNELS) for _ in range(3))
        kind, taps = draw.one("whole", "whole", "first", "before", "unexpanded", "after"), draw.one(3, 3, 5)
        if kind == "after":
            return cls(draw.image(hidden), outputs=outputs)
        usual = dict(kernel=taps, stride=draw.one(1, 2), padding=taps // 2)
        window = draw.one(usual, usual, dict(kernel=draw.between(1, 5, 2), **draw.window()))
        if kind == "first":
            first = dict(expansion_stride=draw.one(1, 2), expansion_padding=draw.between(0, 1, 4))
            return cls(draw.image(3), (hidden, 3, 3, 3), outputs=draw.one(0, outputs), **window, **first)
        expansion = () if kind == "unexpanded" else (2 * hidden, inputs, 1, 1)
        return cls(draw.image(inputs), expansion, outputs=outputs * (kind != "before"), **window)


@dataclass(frozen=True)
class PooledConv2d(Composite):
    """A convolution, and a max pool of its result."""

    operator = "pooled_conv2d"
    data: Shape
    weight: Shape
    pool: Sizes
    """The pool's window."""
    stride: Sizes = 1
    padding: Sizes = 0
    pool_stride: Sizes = 1
    pool_padding: Sizes = 0
    ceil_mode: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._numbers("data", 4)
        self._numbers("weight", 4)
        for field in ("pool", "stride", "pool_stride"):
            self._numbers(field, 2, spread=True)
        for field in ("padding", "pool_padding"):
            self._numbers(field, 4, least=0, spread=True)
        self._one_of("ceil_mode", (False, True))
        self._check_layers()

    def layers(self) -> dict[str, Workload]:
        conv = Conv2d(self.data, self.weight, self.stride, self.padding, dtype=self.dtype)
        window = self.pool, "max", self.pool_stride, self.pool_padding
        return {"weight": conv, "pool": Pool2d(conv.output, *window, ceil_mode=self.ceil_mode, dtype=self.dtype)}

    @classmethod
    def resembling(cls, parts: Sequence[Any]) -> Composite | None:
        if tuple(map(type, parts)) != (Conv2d, Pool2d):
            return None
        conv, pool = parts
        windows = pool.kernel, conv.stride, conv.padding, pool.stride, pool.padding, pool.ceil_mode
        return cls(conv.data, conv.weight, *windows, conv.dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        inputs, pool = draw.between(1, 4), draw.one(3, 3, 2)
        data = draw.one(1, 2), inputs, *draw.between(7, 50, 2)
        weight = draw.one(*CHANNELS), inputs, *draw.one((7, 7), (7, 7), (5, 5), (3, 3), draw.between(3, 8, 2))
        pooling = draw.one(2, 2, 1), draw.between(0, pool // 2, 4), draw.one(False, True)
        return cls(data, weight, pool, 2, draw.between(0, 3, 4), *pooling)


@dataclass(frozen=True)
class Excitation(Composite):
    """The two small layers of a squeeze-and-excitation.

    They are `Dense` layers of a matrix, or 1×1 convolutions of one pixel. An image is averaged to that pixel first.
    """

    operator = "excitation"
    data: Shape
    hidden: int
    outputs: int
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._numbers("data", 2 if np.shape(self.data) == (2,) else 4)
        for field in ("hidden", "outputs"):
            count = getattr(self, field)
            self._require(isinstance(count, int | np.integer), f"{field} must be a whole number, not {count!r}")
            object.__setattr__(self, field, int(count))
        self._check_layers()

    def layers(self) -> dict[str, Workload]:
        (batch, channels, *image), dtype = self.data, self.dtype
        kind, pixel = (Conv2d, (1, 1)) if image else (Dense, ())
        layers: dict[str, Workload] = {"pool": GlobalPool(self.data, dtype=dtype)} if tuple(image) != pixel else {}
        for name, inputs, outputs in (("squeeze", channels, self.hidden), ("excite", self.hidden, self.outputs)):
            layers[name] = kind((batch, inputs, *pixel), (outputs, inputs, *pixel), dtype=dtype)
        return layers

    @classmethod
    def resembling(cls, parts: Sequence[Any]) -> Composite | None:
        *_, squeeze, excite = parts
        if not (isinstance(squeeze, Conv2d | Dense) and isinstance(excite, Conv2d | Dense)):
            return None
        # Many rows are a matrix product, as in a transformer, which a work-group for each would do badly.
        narrows = squeeze.weight[0] < squeeze.weight[1] == excite.weight[0]
        return cls(parts[0].data, squeeze.weight[0], excite.weight[0], excite.dtype) if narrows else None

    @classmethod
    def examples(cls, draw: Draw) -> Workload:
        channels = draw.one(*CHANNELS, 200)
        data = draw.one(draw.image(channels), draw.image(channels), (2, channels, 1, 1), (draw.one(1, 3), channels))
        return cls(data, draw.one(1, 4, 16, 20), channels)
