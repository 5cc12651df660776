"""Finds convolutions, and tells the kinds that templates divide among themselves."""

from __future__ import annotations

from typing import Any

from tvm import relax

from ...workloads import Conv2d, Conv2dTranspose, Workload
from ..matching import Graph, described, matcher, window_of
from ..operand import BLOCK, Shape


def conv2d_of(attrs: Any, dtype: str, data: Shape, weight: Shape) -> Conv2d | None:
    """The workload of Relax's `nn.conv2d`, unless its layout is blocked."""
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "OIHW", "NCHW"):
        return None
    return Conv2d(data, weight, groups=int(attrs.groups), dtype=dtype, **window_of(attrs))


@matcher("nn.conv2d", last=True)
def _conv2d(graph: Graph, call: relax.Call) -> relax.Expr | None:
    return described(graph, call, conv2d_of)


@matcher("nn.conv2d_transpose", last=True)
def _conv2d_transpose(graph: Graph, call: relax.Call) -> relax.Expr | None:
    def describe(attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload | None:
        if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "IOHW", "NCHW"):
            return None
        groups, extra = int(attrs.groups), tuple(map(int, attrs.output_padding))
        return Conv2dTranspose(data, weight, groups=groups, dtype=dtype, output_padding=extra, **window_of(attrs))

    return described(graph, call, describe)


FEW_CHANNELS = 4
"""Up to here, packing the input would mostly store zeros."""


def straddles(conv: Conv2d | Conv2dTranspose) -> str | None:
    """Why the lanes of a sub-group would not all need the same inputs."""
    if conv.groups > 1 and conv.group_outputs % BLOCK:
        return f"a group has {conv.group_outputs} output channels, which do not fill blocks of {BLOCK}"
    return None


def is_first_layer(conv: Conv2d) -> bool:
    """Whether the convolution reads plain NCHW."""
    return conv.groups == 1 and conv.data[1] <= FEW_CHANNELS
