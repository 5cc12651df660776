"""The attributes that convolutions and pools share."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from ....errors import Error
from ....shapes.sizes import below, is_open, larger
from ....workloads.base import window_count
from ..table import Node


@dataclass(frozen=True)
class Window:
    """One entry a spatial axis, with `auto_pad` resolved."""

    kernel: list[int]
    strides: list[int]
    dilation: list[int]
    before: list[int]
    after: list[int]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilation, strict=True)]

    @property
    def padding(self) -> list[int]:
        return self.before + self.after

    def output_sizes(self, sizes: Sequence[int], ceil_mode: bool = False) -> list[int]:
        axes = zip(sizes, self.spans, self.strides, self.before, self.after, strict=True)
        counts = [window_count(*axis, ceil_mode) for axis in axes]
        if is_open(*self.padding):  # It is SAME padding, and this is the plain form of its formula.
            counts = [-(-size // stride) for size, stride in zip(sizes, self.strides, strict=True)]
        if any(below(count, 1) for count in counts):
            raise Error(
                f"its window of {tuple(self.spans)} does not fit in {tuple(sizes)}; give the model a larger input"
            )
        return counts


def sizes_attribute(node: Node, name: str, count: int, least: int) -> list[int]:
    """An attribute of `count` integers, each `least` by default and never less."""
    values = list(node.get(name) or [least] * count)
    if len(values) != count or min(values) < least:
        raise Error(f"its {name} {values} must be {count} numbers, none below {least}")
    return values


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def read_window(node: Node, kernel: Sequence[int]) -> Window:
    sizes = node.shape()[2:]
    rank = len(sizes)
    if not 1 <= rank <= 3 or len(kernel) != rank or min(kernel) < 1:
        raise Error(f"a window of {tuple(kernel)} cannot slide over an input of shape {node.shape()}")
    strides, dilation = sizes_attribute(node, "strides", rank, 1), sizes_attribute(node, "dilations", rank, 1)
    auto_pad, pads = node.get("auto_pad") or "NOTSET", [0] * 2 * rank
    if auto_pad == "NOTSET":
        pads = sizes_attribute(node, "pads", 2 * rank, 0)
    elif auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        for axis, size in enumerate(sizes):
            reach = (-(-size // strides[axis]) - 1) * strides[axis] + (kernel[axis] - 1) * dilation[axis] + 1
            pads[axis], pads[rank + axis] = split_padding(larger(reach - size, 0), auto_pad)
    elif auto_pad != "VALID":
        raise Error(f"its auto_pad {auto_pad!r} is unknown")
    return Window(list(kernel), strides, dilation, pads[:rank], pads[rank:])


def padded_input(node: Node, window: Window, counts: Sequence[int], fill: float) -> tuple[Node, Window]:
    """The node with no padding of its own, on an input that is padded or cut to hold `counts` windows exactly.

    A kernel's padding is fixed, and SAME padding with a stride changes with an open size.
    """
    sizes, rank = node.shape()[2:], len(window.kernel)
    reach = [(count - 1) * step + span for count, step, span in zip(counts, window.strides, window.spans, strict=True)]
    for size in sizes:
        node.at_least(size, 1, "has an empty image")

    def element(at: Sequence[Any], x: te.Tensor) -> Any:
        coordinates = [i - first for i, first in zip(at[2:], window.before, strict=True)]
        inside = tirx.all(
            *(tirx.all(coordinate >= 0, coordinate < size) for coordinate, size in zip(coordinates, sizes, strict=True))
        )
        return tirx.if_then_else(inside, x(*at[:2], *coordinates), tirx.const(fill, node.dtype()))

    padded, name = node.compute((*node.shape()[:2], *reach), element, node.tensor(0)), node.proto.input[0]
    changed = dataclasses.replace(
        node,
        inputs=[padded, *node.inputs[1:]],
        attributes={
            key: value for key, value in node.attributes.items() if key not in ("auto_pad", "ceil_mode", "pads")
        },
        expression=lambda each: padded if each == name else node.expression(each),
    )
    return changed, dataclasses.replace(window, before=[0] * rank, after=[0] * rank)
