"""Resize. Which inputs each output reads, and with what weights, is worked out here for one axis at a time.

So no kernel does arithmetic on coordinates for each element. For an open axis, a small kernel makes the tables.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ....errors import Error
from ....ir import FREE_GROWTH, array_of, check_size, op_name
from ....kernels.arithmetic import quotient
from ....kernels.resampling import TIE, Resampling, blending_taps, nearest_sources, outside_mask
from ....shapes.sizes import below, is_open, larger, smaller
from ....shapes.symbolic import expression
from ...network import device_constant
from ..computed import extent, extents
from ..empty import empty_tensor
from ..table import Node, Value, converter, value_shape

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + TIE),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - TIE),
}
# Sums of up to this many terms are written out, so that the resize is one formula and can fuse.
_UNROLLED_TAPS = 4
# With this denominator at most, float32 scales any size of a picture exactly.
_FINEST_OPEN_SCALE = 64
_TRIAL_SIZE = 1000


@dataclass(frozen=True, eq=False)
class _Axis:
    index: int
    size: int
    resized: int
    scale: Any
    """A number; NaN for the ratio of open sizes; or a float32 of no axes that a run computes."""
    region: tuple[float, float]

    @property
    def is_open(self) -> bool:
        return is_open(self.size, self.resized) or isinstance(self.scale, relax.Expr)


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
        return empty_tensor(shape, node.dtype())

    x, rounded = node.tensor(0), mode != "nearest" and "float" not in node.dtype()
    if rounded:
        x = node.emit(relax.op.astype(x, "float32"))
    outside, picks = [], {}
    for axis in (axis for axis in axes if axis.is_open):
        x = _resize_open(node, x, axis, mode)
        if _mapping(node) == "tf_crop_and_resize":
            beyond = outside_mask(node.builder, *_resampling(node, axis))
            outside.append(relax.op.reshape(beyond, (axis.resized, *[1] * (len(shape) - axis.index - 1))))
    for axis in (axis for axis in axes if not axis.is_open):
        coordinates = _coordinates(node, axis)
        if axis.resized == axis.size and np.array_equal(coordinates, np.arange(axis.size)):
            continue
        if mode == "nearest":
            picks[axis] = _nearest(node, axis, coordinates)
        else:
            x = _blend(node, x, axis, *_taps(node, axis, coordinates, mode))
        if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            beyond = (coordinates < 0) | (coordinates > axis.size - 1)
            outside += [device_constant(beyond.reshape(-1, *[1] * (len(shape) - axis.index - 1)))] * bool(beyond.any())
    if picks:
        x = _pick(node, x, shape, picks)
    if rounded:
        limits = np.iinfo(node.dtype())
        x = relax.op.astype(relax.op.clip(relax.op.round(x), float(limits.min), float(limits.max)), node.dtype())
    for mask in outside:
        x = relax.op.where(mask, node.scalar(node.get("extrapolation_value", 0.0)), x)
    return x


def _read_axes(node: Node) -> list[_Axis]:
    shape = node.shape()
    indices = [node.axis(axis) for axis in node.get("axes") or range(len(shape))]
    sizes = [shape[index] for index in indices]
    regions = [(0.0, 1.0)] * len(indices)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" and node.has(1) and node.constant(1).size:
        regions = [(start, end) for start, end in node.constant(1).reshape(2, -1).T.tolist()]

    if node.has(3) and 0 not in node.shape(3):
        resized = extents(node, 3)
        scales: list[Any] = [
            math.nan if is_open(new, old) else new / old for new, old in zip(resized, sizes, strict=True)
        ]
        policy = node.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            pick = {"not_larger": (min, relax.op.minimum), "not_smaller": (max, relax.op.maximum)}[policy]
            if is_open(*resized, *sizes):
                scale = node.emit(functools.reduce(pick[1], map(functools.partial(_ratio, node), resized, sizes)))
            else:
                scale = pick[0](scales)
            scales, resized = [scale] * len(sizes), _scaled(node, sizes, [scale] * len(sizes), 0.5)
    else:
        scales = node.get("scales") or _scales(node, node.value(1 if _is_early(node) else 2))
        if len(scales) != len(sizes) or not all(isinstance(x, relax.Expr) or 0 < x < math.inf for x in scales):
            raise Error(
                f"its scales {[x if isinstance(x, float) else '?' for x in scales]} do not suit the shape {shape}"
            )
        resized = _scaled(node, sizes, scales, 0)
    return [_Axis(*fields) for fields in zip(indices, sizes, resized, scales, regions, strict=True)]


def _scales(node: Node, given: Value) -> list[Any]:
    """Those that an exporter has joined to computed ones stay numbers, as a batch's and the channels' usually are."""
    if isinstance(given, np.ndarray):
        return list(given.ravel().tolist())
    given = node.as_tensor(given)
    call: Any = node.builder.lookup_binding(given) if isinstance(given, relax.Var) else None
    if op_name(call) == "concat" and isinstance(call.args[0], relax.Tuple):
        return [
            x for part in call.args[0].fields for x in _scales(node, part if array_of(part) is None else array_of(part))
        ]
    return [node.compute((), lambda _, x, n=n: x(n).astype("float32"), given) for n in range(value_shape(given)[0])]


def _ratio(node: Node, resized: int, size: int) -> relax.Expr:
    return node.compute((), lambda _: quotient(expression(resized), expression(size)))


def _scaled(node: Node, sizes: Sequence[int], scales: Sequence[Any], rounding: float) -> list[int]:
    """Where no formula gives a product in float32, the device works it out, and the host reads it."""

    def formula(size: int, scale: Any) -> int | None:
        if isinstance(scale, relax.Expr):
            return None
        if not is_open(size):
            return int(scale * size + rounding if rounding else np.float32(scale) * np.float32(size))
        up, down = scale.as_integer_ratio()
        return size if scale == 1 else node.openness.settled(size * up // down) if down <= _FINEST_OPEN_SCALE else None

    def product(size: int, scale: Any) -> relax.Expr:
        factor = scale if isinstance(scale, relax.Expr) else node.scalar(scale, "float32")
        return node.compute(
            (1,), lambda _, x: (x() * expression(size).astype("float32") + rounding).astype("int64"), factor
        )

    known = [*map(formula, sizes, scales)]
    late = [product(*pair) for *pair, size in zip(sizes, scales, known, strict=True) if size is None]
    read = iter(node.flow.read(node.emit(relax.op.concat(late)), f"{node.proto.output[0]} size") if late else ())
    return [extent(node, next(read)) if size is None else size for size in known]


def _is_early(node: Node) -> bool:
    """Before opset 11 there was one way to map coordinates."""
    return node.proto.op_type == "Upsample" or node.opset < 11


def _mapping(node: Node) -> str:
    return "asymmetric" if _is_early(node) else node.get("coordinate_transformation_mode", "half_pixel")


def _coordinates(node: Node, axis: _Axis) -> np.ndarray:
    """Where each output lies in the input. In float32, as in ONNX Runtime and PyTorch, so that ties fall alike."""
    mode = _mapping(node)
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


def _rounding(node: Node, axis: _Axis) -> str:
    rounding = node.get("nearest_mode", "round_prefer_floor")
    if _is_early(node):
        return "ceil" if isinstance(axis.scale, float) and axis.scale < 1 else "floor"
    if rounding not in _ROUNDINGS:
        raise Error(f"its nearest_mode {rounding!r} is unknown")
    return str(rounding)


def _nearest(node: Node, axis: _Axis, coordinates: np.ndarray) -> np.ndarray:
    return np.asarray(
        _ROUNDINGS[_rounding(node, axis)](coordinates.astype(np.float64)).clip(0, axis.size - 1), np.int32
    )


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


def _taps(node: Node, axis: _Axis, coordinates: np.ndarray, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output reads and their weights, both of shape (outputs, taps)."""
    stretch = min(axis.scale, 1.0) if node.get("antialias") else 1.0
    reach = math.ceil((1 if mode == "linear" else 2) / stretch)
    centres = coordinates.astype(np.float64)[:, None]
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
    known = array_of(x)
    if known is not None and known.size // axis.size * sources.size <= FREE_GROWTH:  # As a table of positions is.
        blended = (np.moveaxis(known, axis.index, -1)[..., sources] * weights).sum(-1)
        return device_constant(np.moveaxis(blended, -1, axis.index).astype(known.dtype))
    return _weighted(node, x, axis, device_constant(sources), device_constant(weights.astype(str(x.ty.dtype))))


def _weighted(node: Node, x: relax.Expr, axis: _Axis, *tables: relax.Expr) -> relax.Expr:
    taps = value_shape(tables[0])[1]

    def element(at: Sequence[tirx.Var], x: te.Tensor, sources: te.Tensor, weights: te.Tensor) -> tirx.Expr:
        def term(tap: tirx.Expr | int) -> tirx.Expr:
            return x(*_along(at, axis, sources(at[axis.index], tap))) * weights(at[axis.index], tap)

        if below(taps, _UNROLLED_TAPS + 1):
            return sum(map(term, range(1, taps)), term(0))
        tap = te.reduce_axis((0, expression(taps)), "tap")
        return te.sum(term(tap), tap)

    return node.compute(_resized_shape(x, axis), element, x, *tables)


def _resampling(node: Node, axis: _Axis) -> tuple[Resampling, relax.Expr]:
    scale = axis.scale
    if not isinstance(scale, relax.Expr):
        scale = _ratio(node, axis.resized, axis.size) if math.isnan(scale) else node.scalar(scale, "float32")
    return Resampling(axis.size, axis.resized, _mapping(node), axis.region), scale


def _resize_open(node: Node, x: relax.Expr, axis: _Axis, mode: str) -> relax.Expr:
    unscaled = not isinstance(axis.scale, relax.Expr) and axis.resized == axis.size and axis.region == (0, 1)
    if unscaled and _mapping(node) != "tf_half_pixel_for_nn":
        return x
    node.at_least(axis.size - smaller(axis.resized, 1), 0, "resizes an empty axis")
    shape = _resized_shape(x, axis)
    if mode == "nearest" and (factor := _whole_factor(node, axis)):
        return node.compute(shape, lambda at, x: x(*_along(at, axis, at[axis.index] // factor)), x)
    if mode == "nearest":
        sources = nearest_sources(node.builder, *_resampling(node, axis), _rounding(node, axis))
        return node.compute(shape, lambda at, x, sources: x(*_along(at, axis, sources(at[axis.index]))), x, sources)
    reach, flags = 1 if mode == "linear" else 2, [bool(node.get(name)) for name in ("antialias", "exclude_outside")]
    if flags[0] and isinstance(axis.scale, float) and not math.isnan(axis.scale):
        reach = math.ceil(reach / min(axis.scale, 1))
    elif flags[0]:  # A given scale may be half an output below the sizes' ratio.
        reach = node.flow.named(reach * (axis.size // larger(axis.resized - 1, 1) + 1), f"{node.proto.output[0]} reach")
    cubic = node.get("cubic_coeff_a", -0.75) if mode == "cubic" else None
    sources, weights = blending_taps(node.builder, *_resampling(node, axis), reach, cubic, flags)
    return _weighted(node, x, axis, sources, node.emit(relax.op.astype(weights, str(x.ty.dtype))))


def _whole_factor(node: Node, axis: _Axis) -> int | None:
    """How often each element is repeated, if that is all. It needs no table."""
    if isinstance(axis.scale, relax.Expr) or _mapping(node) in ("align_corners", "tf_crop_and_resize"):
        return None
    factor = axis.resized // axis.size if math.isnan(axis.scale) else axis.scale
    if (
        is_open(factor)
        or factor != int(factor)
        or factor < 1
        or not (axis.scale == factor or axis.resized == factor * axis.size)
    ):
        return None
    trial = dataclasses.replace(axis, size=_TRIAL_SIZE, resized=_TRIAL_SIZE * int(factor), scale=factor)
    return (
        int(factor)
        if np.array_equal(_nearest(node, trial, _coordinates(node, trial)), np.arange(trial.resized) // factor)
        else None
    )
