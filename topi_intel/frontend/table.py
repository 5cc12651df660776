"""What it takes to read a further ONNX operator. See docs/onnx.md."""

from .onnx.table import Node, converter

__all__ = ["Node", "converter"]
