"""Frozen descriptions of operators: shapes, attributes and type. Importing this loads no TVM.

Shapes are the plain ones (NCHW data, OIHW weights), whatever layout a schedule keeps them in. A stride, dilation or
kernel is one number or (height, width). Padding is one number, (height, width) or (top, left, bottom, right).
"""

from .attention import Attention
from .base import BYTES as BYTES
from .base import FLOATS as FLOATS
from .base import INTEGERS as INTEGERS
from .base import Shape as Shape
from .base import Slot, Workload
from .composites import Composite, Excitation, InvertedResidual, PooledConv2d
from .convolution import Conv2d, Conv2dTranspose
from .elementwise import Elementwise
from .matrices import Dense, Matmul, NarrowDense
from .pooling import GlobalPool, Pool2d, Softmax
from .ragged import FlattenAndUnpad, PadAndUnflatten
from .ragged import Ragged as Ragged
from .reduce import ByteRange, Norm, Reduce

__all__ = [
    "Attention",
    "ByteRange",
    "Composite",
    "Conv2d",
    "Conv2dTranspose",
    "Dense",
    "Elementwise",
    "Excitation",
    "FlattenAndUnpad",
    "GlobalPool",
    "InvertedResidual",
    "Matmul",
    "NarrowDense",
    "Norm",
    "PadAndUnflatten",
    "Pool2d",
    "PooledConv2d",
    "Reduce",
    "Slot",
    "Softmax",
    "Workload",
]
