"""Photographs in and class names out, for networks trained on ImageNet."""

import json
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import Error
from . import hub

__all__ = ["class_names", "read_image"]

# What timm evaluates its a1_in1k weights with.
_CROP_SHARE = 0.95
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def _in_bytes(pillow: ModuleType, picture: Any, kind: str) -> Any:
    """Pillow's own conversion clips deeper pixels to 0 to 255, and does not scale them."""
    if picture.mode[0] not in "IF":
        return picture
    values = np.asarray(picture, np.float64)
    low, high = values.min(), values.max()
    if picture.mode.startswith("I;16") or (picture.mode == "I" and kind in ("PNG", "PPM")):
        white = 65535
    elif picture.mode == "F" and low >= 0 and high <= 1:
        white = 1
    elif low >= 0 and high <= 255 and not np.any(values % 1):
        white = 255
    else:
        raise ValueError(f"its values run from {low:g} to {high:g}, and nothing says which is white")
    grey = pillow.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(pillow.fromarray(np.uint8(255) * (values != picture.info["transparency"])))
    return grey


def _opaque(pillow: ModuleType, picture: Any) -> Any:
    """In RGB on a white ground, as viewers show it; on a black one, if nothing would show on white."""
    picture = picture.convert("RGBA")
    shown = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture)
    if all(darkest == 255 for darkest, _ in shown.getextrema()):
        shown = pillow.alpha_composite(pillow.new("RGBA", picture.size, "black"), picture)
    return shown.convert("RGB")


def read_image(path: str | os.PathLike[str], shape: Sequence[int]) -> np.ndarray:
    """A picture resized, cropped to its centre and normalised: float32 of `shape`, (batch, 3, height, width)."""
    if len(shape) != 4 or shape[1] != 3:
        raise Error(f"a picture needs an input of shape (batch, 3, height, width), and this one is {tuple(shape)}")
    pillow = hub.require("PIL.Image", "pillow", "reading a picture")
    operations = hub.require("PIL.ImageOps", "pillow", "reading a picture")
    try:
        with pillow.open(path) as file:
            picture = _opaque(pillow, _in_bytes(pillow, operations.exif_transpose(file), file.format))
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
