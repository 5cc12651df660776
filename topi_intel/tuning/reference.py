"""What each workload should give, computed with numpy in float64 and sharing nothing with the TE definitions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from ..workloads import (
    BYTES,
    Conv2d,
    Conv2dTranspose,
    Dense,
    Elementwise,
    FlattenAndUnpad,
    GlobalPool,
    Matmul,
    Pool2d,
    Ragged,
    Softmax,
    Workload,
)


def _taps(window: Conv2d | Pool2d, data: np.ndarray, fill: float) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each kernel position, the inputs that all outputs see there."""
    (top, left, _, _), (_, _, height, width) = window.padding, window.output
    spans = [
        size * step + k * d
        for size, step, k, d in zip((height, width), window.stride, window.kernel, window.dilation, strict=True)
    ]
    padded = np.pad(data, [(0, 0), (0, 0), (top, spans[0]), (left, spans[1])], constant_values=fill)
    for y, x in itertools.product(*map(range, window.kernel)):
        shifted = padded[:, :, y * window.dilation[0] :: window.stride[0], x * window.dilation[1] :: window.stride[1]]
        yield y, x, shifted[:, :, :height, :width]


def _conv2d(conv: Conv2d, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
    weight = weight.reshape(conv.groups, conv.group_outputs, conv.group_inputs, *conv.kernel)
    grouped = (data.shape[0], conv.groups, conv.group_inputs, -1)
    taps = _taps(conv, data, conv.pad_value)
    total = sum(np.ascontiguousarray(weight[..., y, x]) @ seen.reshape(grouped) for y, x, seen in taps)
    return np.reshape(total, conv.output)


def _conv2d_transpose(conv: Conv2dTranspose, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
    (batch, _, height, width), (top, left, bottom, right) = data.shape, conv.padding
    full = np.zeros((*conv.output[:2], conv.output[2] + top + bottom, conv.output[3] + left + right))
    weight = weight.reshape(conv.groups, conv.group_inputs, conv.group_outputs, *conv.kernel).swapaxes(1, 2)
    data = data.reshape(batch, conv.groups, conv.group_inputs, -1)
    for y, x in itertools.product(*map(range, conv.kernel)):
        reached = full[:, :, y * conv.dilation[0] :: conv.stride[0], x * conv.dilation[1] :: conv.stride[1]]
        reached[:, :, :height, :width] += (np.ascontiguousarray(weight[..., y, x]) @ data).reshape(
            batch, -1, height, width
        )
    return full[:, :, top : top + conv.output[2], left : left + conv.output[3]]


def _pool2d(pool: Pool2d, data: np.ndarray) -> np.ndarray:
    if pool.kind == "max":
        return np.max([seen for *_, seen in _taps(pool, data, -np.inf)], axis=0)
    counted = np.ones((1, 1, *data.shape[2:]))
    if pool.count_include_pad:
        top, left, bottom, right = pool.padding
        counted = np.pad(counted, [(0, 0), (0, 0), (0, bottom), (0, right)], constant_values=1)
        counted = np.pad(counted, [(0, 0), (0, 0), (top, 0), (left, 0)], constant_values=1)
        bare = Pool2d(counted.shape, pool.kernel, "avg", pool.stride, 0, pool.dilation, pool.ceil_mode)
        counts = sum(seen for *_, seen in _taps(bare, counted, 0))[:, :, : pool.output[2], : pool.output[3]]  # type: ignore[index]
    else:
        counts = sum(seen for *_, seen in _taps(pool, counted, 0))
    return np.asarray(sum(seen for *_, seen in _taps(pool, data, 0)) / np.maximum(counts, 1))


def _ragged(move: Ragged, data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Integers keep their type, as float64 cannot hold every int64."""
    data = data.astype(np.float64) if data.dtype.kind == "f" else data
    if isinstance(move, FlattenAndUnpad):
        return data.reshape(move.rows, move.width)[indices].reshape(move.output)
    padded = np.zeros((move.rows, move.width), data.dtype)
    np.add.at(padded, indices, data.reshape(move.count, move.width))
    return padded.reshape(move.output)


def reference(workload: Workload, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The workload's result on plain arrays."""
    if isinstance(workload, Ragged):
        return _ragged(workload, np.asarray(inputs["data"]), np.asarray(inputs["indices"]))
    data, *weight = (np.asarray(inputs[name], np.float64) for name in workload.inputs)
    if len(weight) > 1:
        weight = [(weight[0].T - weight[1]).T]  # Less each output's zero point.
    match workload:
        case Conv2d():
            return _conv2d(workload, data, *weight)
        case Conv2dTranspose():
            return _conv2d_transpose(workload, data, *weight)
        case Dense():
            return np.asarray(data @ weight[0].T)
        case Matmul():
            return np.asarray(data @ weight[0])
        case Pool2d():
            return _pool2d(workload, data)
        case GlobalPool():
            return np.asarray(getattr(data, {"avg": "mean"}.get(workload.kind, workload.kind))((2, 3), keepdims=True))
        case Softmax():
            powers = np.exp(data - data.max(workload.axis, keepdims=True))
            return np.asarray(powers / powers.sum(workload.axis, keepdims=True))
        case Elementwise():
            return data
    raise TypeError(f"no reference for {type(workload).__name__}")


def sample_inputs(workload: Workload, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Random inputs of the workload's type. Weights are scaled so that results stay near 1, however long the sum."""
    if isinstance(workload, Ragged):
        indices = rng.integers(max(workload.rows, 1), size=workload.count).astype(workload.index_dtype)
        return {"data": rng.uniform(0, 100, workload.data).astype(workload.dtype), "indices": indices}
    if workload.dtype in BYTES:
        every_byte = {name: rng.integers(256, size=shape, dtype=np.uint8) for name, shape in workload.inputs.items()}
        return {name: array.view(workload.input_dtype(name)) for name, array in every_byte.items()}
    if np.dtype(workload.dtype).kind != "f":
        high = 2 if workload.dtype == "bool" else 100
        return {name: rng.integers(high, size=shape).astype(workload.dtype) for name, shape in workload.inputs.items()}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in workload.inputs.items()}
    if "weight" in inputs:
        inputs["weight"] /= np.float32(np.sqrt(max(1, workload.flops / 2 / np.prod(workload.output))))
    return {name: array.astype(workload.dtype) for name, array in inputs.items()}


def tolerance(workload: Workload) -> float:
    """The error that a right kernel stays within, as a share of the largest result."""
    return {"float32": 1e-4, "float16": 1e-2}.get(workload.dtype, 0.0)
