"""Random numbers by Philox, a counter-based generator: an element follows from its index and the seeds alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import relax, tirx

from ..shapes.symbolic import expression
from .imperative import Array, Routine, call_routine

# Philox2x32-10, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROUNDS, _MULTIPLIER, _KEY_STEP = 10, 0xD256D193, 0x9E3779B9


def random_floats(builder: relax.BlockBuilder, shape: Sequence[int], seeds: Sequence[int], normal: bool) -> relax.Expr:
    """float32 from two seeds: uniform from 0 up to 1, or standard normal."""

    def philox(code: Routine, result: Array) -> None:
        with code.items(math.prod(shape)) as (item,):
            left, right, key = (
                code.variable(start, name, "uint32")
                for start, name in zip((item, *map(expression, seeds)), ("left", "right", "key"), strict=True)
            )
            for _ in range(_ROUNDS):
                product = code.let(left.value.astype("uint64") * tirx.const(_MULTIPLIER, "uint64"), "product")
                left.value = (product >> tirx.const(32, "uint64")).astype("uint32") ^ key.value ^ right.value
                right.value = product
                key.value += tirx.const(_KEY_STEP, "uint32")
            first, second = ((x.value >> tirx.const(8, "uint32")).astype("float32") * 2.0**-24 for x in (left, right))
            # Box and Muller's transform.
            result[item] = tirx.sqrt(-2 * tirx.log(1 - first)) * tirx.cos(2 * math.pi * second) if normal else first

    return call_routine(builder, philox, [], [(shape, "float32")])[0]
