"""ONNX models as Relax modules."""
