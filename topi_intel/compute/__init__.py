"""What to compute: the TE definitions, plain and untiled, for any target."""

from . import activations
from .convolution import conv2d, pack_conv2d_weights
from .layers import dense, global_pool, pool2d, softmax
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
