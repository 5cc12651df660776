"""Photographs in and class names out, for networks trained on ImageNet."""

import json
import os
from collections.abc import Sequence

import numpy as np

from ..errors import Error
from . import hub

__all__ = ["class_names", "read_image"]

# What timm evaluates its a1_in1k weights with.
_CROP_SHARE = 0.95
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def read_image(path: str | os.PathLike[str], shape: Sequence[int]) -> np.ndarray:
    """A picture resized, cropped to its centre and normalised: float32 of `shape`, (batch, 3, height, width)."""
    if len(shape) != 4 or shape[1] != 3:
        raise Error(f"a picture needs an input of shape (batch, 3, height, width), and this one is {tuple(shape)}")
    pillow = hub.require("PIL.Image", "pillow", "reading a picture")
    operations = hub.require("PIL.ImageOps", "pillow", "reading a picture")
    try:
        with pillow.open(path) as file:
            picture = operations.exif_transpose(file).convert("RGB")
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        raise Error(f"cannot read the picture {os.fspath(path)!r} ({error}); give a JPEG or PNG file") from error
    height, width = shape[2:]
    scale = max(int(height / _CROP_SHARE) / picture.height, int(width / _CROP_SHARE) / picture.width)
    size = (max(width, round(picture.width * scale)), max(height, round(picture.height * scale)))
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    picture = picture.resize(size, pillow.Resampling.BICUBIC).crop((left, top, left + width, top + height))
    pixels = (np.asarray(picture, np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(np.broadcast_to(pixels.transpose(2, 0, 1), shape)).copy()


def class_names() -> list[str]:
    """ImageNet's 1,000 class names, in the order of a network's outputs."""
    labels = json.loads(hub.download("microsoft/resnet-50", "config.json").read_text("utf-8"))["id2label"]
    return [labels[str(index)] for index in range(len(labels))]
