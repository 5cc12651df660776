"""Generating text with a language model."""

from .decoder import Decoder

__all__ = ["Decoder"]
