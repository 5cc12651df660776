"""Quantised ONNX models for tests."""

import logging

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import topi_intel
from tests.support.models import make_model, node


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def dequantize(name, **attributes):
    """From `name`, with `name_scale` and `name_zero`, to `name_real`."""
    return node("DequantizeLinear", [name, f"{name}_scale", f"{name}_zero"], [f"{name}_real"], **attributes)


def quantize(source, name="y", **attributes):
    return node("QuantizeLinear", [source, f"{name}_scale", f"{name}_zero"], [name], **attributes)


def parameters(name, scale, zero):
    return {f"{name}_scale": np.asarray(scale, np.float32), f"{name}_zero": zero}


def check(nodes, feeds, weights, steps=1, opset=21, **options):
    """The compiled model, once its result is within `steps` of ONNX's reference, and nearly always equal to it."""
    model = make_model(nodes, feeds, weights, opset=opset)
    compiled = topi_intel.compile(model, **options)
    (result,), (expected,) = compiled.run(feeds), ReferenceEvaluator(model).run(None, feeds)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert len(np.unique(expected)) > min(8, expected.size // 4), "the scales leave nothing to compare"
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    else:
        assert np.abs(result.astype(np.int64) - expected).max() <= steps
        assert (result != expected).mean() < 0.01
    return compiled


def operators(compiled):
    """Each launch's operator and type."""
    return [(k.workload["operator"], k.workload["dtype"]) if k.workload else ("generic", "") for k in compiled.kernels]


def quantized_by_onnx_runtime(model, samples, folder, **options):
    """The path of the model as ONNX Runtime's quantiser writes it, calibrated on `samples`."""

    class Reader(quantization.CalibrationDataReader):
        rest = iter(samples)

        def get_next(self):
            return next(self.rest, None)

    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    handlers = logging.root.handlers[:]
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), **options)
    logging.root.handlers[:] = handlers  # It logs its advice through the root logger, which adds one.
    return folder / "int8.onnx"
