"""Between plain NCHW and the packed layout NCHW16c."""

from __future__ import annotations

from tvm import te

from ..kernels.operand import BLOCK, Operand
from ..kernels.output import packed_output, plain_output, unchanged
from ..shapes.symbolic import extents_of


def pack(data: te.Tensor) -> te.Tensor:
    """NCHW to NCHW16c."""
    plain = Operand.of(data)
    return packed_output(
        plain.shape, lambda n, block, y, x, lane: plain.clamped(n, block * BLOCK + lane, y, x), unchanged
    )


def unpack(data: te.Tensor, channels: int) -> te.Tensor:
    """NCHW16c to NCHW."""
    batch, _, height, width, _ = extents_of(data)
    return plain_output(Operand.of(data, (batch, channels, height, width)), unchanged)
