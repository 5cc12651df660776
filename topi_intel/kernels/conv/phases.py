"""The phases of a transposed convolution.

Outputs whose positions are equal modulo the stride, a *phase*, use the same kernel taps. Each phase is an ordinary
convolution with those taps alone, so no zero between the inputs is ever multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...workloads import Conv2dTranspose
from ...workloads.base import span
from ..operand import ceil_div

Taps = list[list[tuple[int, int]]]
"""For each phase of one axis, its taps, each with how far its input is from `output // stride`."""


def _taps(kernel: int, stride: int, dilation: int, padding: int = 0) -> Taps:
    reach = [padding - tap * dilation for tap in range(kernel)]
    return [[(t, (p + r) // stride) for t, r in enumerate(reach) if (p + r) % stride == 0] for p in range(stride)]


def phase_taps(conv: Conv2dTranspose, axis: int) -> Taps:
    """The table of the rows, or of the columns."""
    return _taps(conv.kernel[axis], conv.stride[axis], conv.dilation[axis], conv.padding[axis])


def phase_kernels(kernel: Sequence[int], strides: Sequence[int], dilation: Sequence[int]) -> np.ndarray:
    """Each phase of an unpadded layer as a plain kernel, (phases, *taps), of flat indices into the layer's own.

    A tap that a phase lacks has the index one past the last.
    """
    sizes = [*map(ceil_div, map(span, kernel, dilation), strides)]
    kernels = np.full((math.prod(strides), *sizes), math.prod(kernel), np.int32)
    for phase, axes in enumerate(itertools.product(*map(_taps, kernel, strides, dilation))):
        for entries in itertools.product(*axes):
            taps, shifts = zip(*entries, strict=True)
            kernels[(phase, *np.add(sizes, shifts) - 1)] = np.ravel_multi_index(taps, kernel)
    return kernels
