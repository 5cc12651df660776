"""Resize. Which inputs each output reads, and with what weights, is worked out here for one axis at a time.

So no kernel does arithmetic on coordinates, where one rounding picks another pixel.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from tvm import relax, te, tirx

from ....errors import Error
from ....ir import FREE_GROWTH, array_of, check_size
from ....shapes.sizes import OpenSizeError, is_open, smaller
from ....shapes.symbolic import expression
from ...network import device_constant
from ..table import Node, Value, converter, value_shape

# As in ONNX Runtime, a place that float32 puts this close to a tie is that tie.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
}
# Sums of up to this many terms are written out, so that the resize is one formula and can fuse.
_UNROLLED_TAPS = 4
# With this denominator at most, float32 scales any size of a picture exactly.
_FINEST_OPEN_SCALE = 64
_TRIAL_SIZE = 1000


@dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    resized: int
    scale: float
    region: tuple[float, float]

    @property
    def is_open(self) -> bool:
        return is_open(self.size, self.resized)


@converter("Resize", "Upsample")
def _resize(node: Node) -> Value:
    mode = {"bilinear": "linear"}.get(node.get("mode"), node.get("mode", "nearest"))
    if mode not in ("nearest", "linear", "cubic"):
        raise Error(f"its mode {mode!r} is unknown")
    axes, shape = _read_axes(node), list(node.shape())
    for axis in axes:
        shape[axis.index] = axis.resized
    check_size(shape, "its result")
    if 0 in shape:
        return np.empty(shape, node.dtype())

    x, rounded = node.tensor(0), mode != "nearest" and "float" not in node.dtype()
    if rounded:
        x = node.emit(relax.op.astype(x, "float32"))
    outside, picks = [], {}
    shifts = node.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    changing = (axis for axis in axes if shifts or axis.resized != axis.size or axis.region != (0, 1))
    x = _resize_open(node, x, [axis for axis in changing if axis.is_open], mode)
    for axis in (axis for axis in axes if not axis.is_open):
        places = _places(node, axis)
        if axis.resized == axis.size and np.array_equal(places, np.arange(axis.size)):
            continue
        if mode == "nearest":
            picks[axis] = _nearest(node, axis, places)
        else:
            x = _blend(node, x, axis, *_taps(node, axis, places, mode))
        if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            beyond = (places < 0) | (places > axis.size - 1)
            outside.append(beyond.reshape(-1, *[1] * (len(shape) - axis.index - 1)))
    if picks:
        x = _pick(node, x, shape, picks)
    if rounded:
        limits = np.iinfo(node.dtype())
        x = relax.op.astype(relax.op.clip(relax.op.round(x), float(limits.min), float(limits.max)), node.dtype())
    for mask in filter(np.any, outside):
        x = relax.op.where(device_constant(mask), node.scalar(node.get("extrapolation_value", 0.0)), x)
    return x


def _read_axes(node: Node) -> list[_Axis]:
    shape = node.shape()
    indices = [node.axis(axis) for axis in node.get("axes") or range(len(shape))]
    sizes = [shape[index] for index in indices]
    regions = [(0.0, 1.0)] * len(indices)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" and node.has(1) and node.constant(1).size:
        regions = [(start, end) for start, end in node.constant(1).reshape(2, -1).T.tolist()]

    if node.has(3) and 0 not in node.shape(3):
        resized = node.sizes(3)
        scales = [math.nan if is_open(new, old) else new / old for new, old in zip(resized, sizes, strict=True)]
        policy = node.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(sizes)
            resized = [int(scales[0] * size + 0.5) for size in sizes]
    else:
        scales = node.get("scales") or node.constant(1 if _is_early(node) else 2).tolist()
        if len(scales) != len(sizes) or not all(0 < scale < math.inf for scale in scales):
            raise Error(f"its scales {scales} do not suit an input of shape {shape}")
        resized = [_scaled(node, size, scale) for scale, size in zip(scales, sizes, strict=True)]
    return [_Axis(*fields) for fields in zip(indices, sizes, resized, scales, regions, strict=True)]


def _scaled(node: Node, size: int, scale: float) -> int:
    up, down = scale.as_integer_ratio()
    if is_open(size) and down <= _FINEST_OPEN_SCALE:
        return size if scale == 1 else node.openness.settled(size * up // down)
    return int(np.float32(scale) * np.float32(int(size)))


def _is_early(node: Node) -> bool:
    """Before opset 11 there was one way to map coordinates."""
    return node.proto.op_type == "Upsample" or node.opset < 11


def _places(node: Node, axis: _Axis) -> np.ndarray:
    """Where each output lies in the input. In float32, as in ONNX Runtime and PyTorch, so that ties fall alike."""
    mode = "asymmetric" if _is_early(node) else node.get("coordinate_transformation_mode", "half_pixel")
    at, scale, last = np.arange(axis.resized, dtype=np.float32), np.float32(axis.scale), axis.size - 1
    if mode == "asymmetric":
        return at / scale
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if mode in ("align_corners", "pytorch_half_pixel") and axis.resized == 1:
        return at
    if mode == "align_corners":
        return at * last / (axis.resized - 1)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (at + 0.5) / scale - 0.5
    if mode == "half_pixel_symmetric":
        offset = axis.size / 2 * (1 - axis.resized / (scale * axis.size))
        return (offset + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
    if mode == "tf_crop_and_resize":
        start, end = map(np.float32, axis.region)
        if axis.resized == 1:
            return at + (start + end) * last / 2
        return start * last + at * (end - start) * last / (axis.resized - 1)
    raise Error(f"its coordinate_transformation_mode {mode!r} is unknown")


def _along(at: Sequence[tirx.Var], axis: _Axis, index: tirx.Expr) -> tuple[tirx.Expr, ...]:
    return (*at[: axis.index], index, *at[axis.index + 1 :])


def _resized_shape(x: relax.Expr, axis: _Axis) -> list[int]:
    return [axis.resized if index == axis.index else size for index, size in enumerate(value_shape(x))]


def _nearest(node: Node, axis: _Axis, places: np.ndarray) -> np.ndarray:
    rounding = node.get("nearest_mode", "round_prefer_floor")
    if _is_early(node):
        rounding = "ceil" if axis.scale < 1 else "floor"
    if rounding not in _ROUNDINGS:
        raise Error(f"its nearest_mode {rounding!r} is unknown")
    return np.asarray(_ROUNDINGS[rounding](places.astype(np.float64)).clip(0, axis.size - 1), np.int32)


def _pick(node: Node, x: relax.Expr, shape: Sequence[int], picks: Mapping[_Axis, np.ndarray]) -> relax.Expr:
    """All axes in one pass. One whose sources follow a plain ratio needs no table."""
    ratios, tabled = {}, []
    for axis, sources in picks.items():
        down, up = Fraction(axis.size, axis.resized).as_integer_ratio()
        if np.array_equal(sources, np.arange(axis.resized) * down // up) and axis.resized * down < 2**31:
            ratios[axis.index] = down, up
        else:
            tabled.append(axis)

    def element(at: Sequence[tirx.Var], x: te.Tensor, *tables: te.Tensor) -> tirx.Expr:
        sources = {index: at[index] * down // up for index, (down, up) in ratios.items()}
        sources |= {axis.index: table(at[axis.index]) for axis, table in zip(tabled, tables, strict=True)}
        return x(*(sources.get(index, own) for index, own in enumerate(at)))

    return node.compute(shape, element, x, *(device_constant(picks[axis]) for axis in tabled))


def _taps(node: Node, axis: _Axis, places: np.ndarray, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output reads and their weights, both of shape (outputs, taps)."""
    stretch = min(axis.scale, 1.0) if node.get("antialias") else 1.0
    reach = math.ceil((1 if mode == "linear" else 2) / stretch)
    centres = places.astype(np.float64)[:, None]
    sources = np.floor(centres) + np.arange(1 - reach, reach + 1)
    distance = np.abs(sources - centres) * stretch
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:  # Keys' cubic convolution kernel.
        a = node.get("cubic_coeff_a", -0.75)
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    if node.get("exclude_outside"):
        weights = weights * ((sources >= 0) & (sources < axis.size))
    total = weights.sum(axis=1, keepdims=True)
    return sources.clip(0, axis.size - 1).astype(np.int32), weights / np.where(total == 0, 1, total)


def _blend(node: Node, x: relax.Expr, axis: _Axis, sources: np.ndarray, weights: np.ndarray) -> relax.Expr:
    taps, known = sources.shape[1], array_of(x)
    if known is not None and known.size // axis.size * sources.size <= FREE_GROWTH:  # As a table of positions is.
        blended = (np.moveaxis(known, axis.index, -1)[..., sources] * weights).sum(-1)
        return device_constant(np.moveaxis(blended, -1, axis.index).astype(known.dtype))

    def element(at: Sequence[tirx.Var], x: te.Tensor, sources: te.Tensor, weights: te.Tensor) -> tirx.Expr:
        def term(tap: tirx.Expr | int) -> tirx.Expr:
            return x(*_along(at, axis, sources(at[axis.index], tap))) * weights(at[axis.index], tap)

        if taps <= _UNROLLED_TAPS:
            return sum(map(term, range(1, taps)), term(0))
        tap = te.reduce_axis((0, taps), "tap")
        return te.sum(term(tap), tap)

    tables = device_constant(sources), device_constant(weights.astype(str(x.ty.dtype)))
    return node.compute(_resized_shape(x, axis), element, x, *tables)


def _resize_open(node: Node, x: relax.Expr, axes: Sequence[_Axis], mode: str) -> relax.Expr:
    """With no table: nearest by a whole factor, and linear, where a coordinate's rounding does no harm."""
    if not axes:
        return x
    if mode == "nearest":
        factors = {axis.index: _whole_factor(node, axis) for axis in axes}
        shape = value_shape(x)
        for axis in axes:
            shape = (*shape[: axis.index], axis.resized, *shape[axis.index + 1 :])
        return node.compute(shape, lambda at, x: x(*(i // factors.get(n, 1) for n, i in enumerate(at))), x)
    if mode != "linear" or node.get("antialias"):
        raise OpenSizeError("it needs fixed sizes for cubic or antialiased interpolation")
    for axis in axes:
        node.at_least(axis.size, smaller(axis.resized, 1), "resizes an empty axis")
        x = node.compute(_resized_shape(x, axis), functools.partial(_interpolated, node, axis), x)
    return x


def _whole_factor(node: Node, axis: _Axis) -> int:
    factor = axis.resized // axis.size if math.isnan(axis.scale) else axis.scale
    if (
        not is_open(factor)
        and factor == int(factor) > 0
        and (axis.scale == factor or axis.resized == factor * axis.size)
    ):
        trial = dataclasses.replace(axis, size=_TRIAL_SIZE, resized=_TRIAL_SIZE * int(factor), scale=factor)
        evenly = node.get("coordinate_transformation_mode") not in ("align_corners", "tf_crop_and_resize")
        if evenly and np.array_equal(_nearest(node, trial, _places(node, trial)), np.arange(trial.resized) // factor):
            return int(factor)
    raise OpenSizeError("it needs fixed sizes, unless it repeats each element a whole number of times")


def _interpolated(node: Node, axis: _Axis, at: Sequence[tirx.Var], x: te.Tensor) -> tirx.Expr:
    mode = "asymmetric" if _is_early(node) else node.get("coordinate_transformation_mode", "half_pixel")
    own, (size, resized) = (
        at[axis.index].astype("float32"),
        (expression(n).astype("float32") for n in (axis.size, axis.resized)),
    )
    scale = resized / size if math.isnan(axis.scale) else tirx.const(axis.scale, "float32")
    centred = (own + 0.5) / scale - 0.5
    places = {
        "align_corners": own * (size - 1) / tirx.max(resized - 1, 1),
        "asymmetric": own / scale,
        "half_pixel": centred,
        "pytorch_half_pixel": tirx.Select(resized > 1, centred, own),
    }
    if mode not in places:
        raise OpenSizeError(f"it needs fixed sizes for the coordinate_transformation_mode {mode!r}")
    place = tirx.max(tirx.min(places[mode], size - 1), 0)
    first, dtype = place.astype("int32"), str(x.dtype)
    share = (place - first.astype("float32")).astype(dtype)
    low, high = (x(*_along(at, axis, tirx.min(first + step, axis.size - 1))) for step in (0, 1))
    return low * (1 - share) + high * share
