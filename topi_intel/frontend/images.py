"""Photographs in and class names out. They are defined outside this package, so that a saved model needs no TVM."""

from ..support.images import class_names, read_image

__all__ = ["class_names", "read_image"]
