"""What to compute: the TE definitions, with no loops and no device."""

from . import activations
from .convolution import conv2d, pack_conv2d_weights
from .layout import pack, unpack

__all__ = ["activations", "conv2d", "pack", "pack_conv2d_weights", "unpack"]
