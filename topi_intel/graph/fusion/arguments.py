"""The arguments of one kernel."""

from __future__ import annotations

import dataclasses

import numpy as np
from tvm import relax, te, tirx

from ...dtypes import kind_of
from ...ir import Bounds, array_of, check_size, constant, dtype_of, static_shape
from ...kernels.operand import BLOCK, Operand, Shape, packed_shape, round_up, zero_padded
from .bfloat16 import narrowed, widened

_LARGE = 1 << 12
"""Elements from which on a formula's constant is worth storing in fewer bits."""


class Arguments:
    """The arguments of one kernel, made as its definition asks for them."""

    def __init__(self) -> None:
        self.values: list[relax.Expr] = []
        self.tensors: list[te.Tensor] = []
        self.bounds: list[Bounds] = []

    def operand(self, value: relax.Expr, shape: Shape | None = None, name: str = "operand") -> Operand:
        """A value in memory that stores a tensor of `shape`."""
        for known, tensor in zip(self.values, self.tensors, strict=True):
            if known.same_as(value):
                return Operand.of(tensor, shape)
        check_size(static_shape(value), "a tensor")
        name = name if all(tensor.name != name for tensor in self.tensors) else f"{name}{len(self.tensors)}"
        self.values.append(value)
        self.tensors.append(te.placeholder(static_shape(value), dtype_of(value), name))
        return Operand.of(self.tensors[-1], shape)

    def require(self, indices: relax.Expr, bounds: Bounds) -> None:
        """Have indices tested before the kernel runs, unless they are known to be in range."""
        known = array_of(indices)
        if 0 not in static_shape(indices) and (known is None or not bounds.hold_for(known)):
            self.operand(indices, name="indices")
            position = next(index for index, value in enumerate(self.values) if value.same_as(indices))
            self.bounds.append(dataclasses.replace(bounds, position=position))

    def constant(self, array: np.ndarray, channels: int | None) -> Operand:
        """A constant, laid out for a kernel whose lanes are `channels`. A single number goes into the code."""
        shape, dtype = array.shape, str(array.dtype)
        if array.size <= 1 and (kind_of(array.dtype) == "f" or np.all(np.abs(array.astype(float)) < 2**31)):
            number = tirx.const(array.item() if array.size else 0, dtype)
            return Operand(shape, dtype, lambda *_: number, shape)
        if channels == array.size:
            array = zero_padded(array, [round_up(n, BLOCK) if n == channels else n for n in shape])
        elif array.ndim == 4 and channels == shape[1]:
            batch, blocks, height, width, _ = packed_shape(shape)
            array = zero_padded(array, (batch, blocks * BLOCK, height, width))
            array = array.reshape(batch, blocks, BLOCK, height, width).transpose(0, 1, 3, 4, 2)
        stored = narrowed(array) if array.size >= _LARGE else array
        return widened(self.operand(constant(stored), shape, "constant"), dtype)
