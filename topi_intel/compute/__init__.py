"""What to compute: the TE definitions, with no loops and no device."""

from . import activations
from .bare import dense, global_pool, pool2d, softmax
from .convolution import conv2d, pack_conv2d_weights
from .layout import pack, unpack
from .ragged import flatten_and_unpad, pad_and_unflatten

__all__ = [
    "activations",
    "conv2d",
    "dense",
    "flatten_and_unpad",
    "global_pool",
    "pack",
    "pack_conv2d_weights",
    "pad_and_unflatten",
    "pool2d",
    "softmax",
    "unpack",
]
