"""Resize's tables of sources and weights, for an axis whose size or scale only a run knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, tirx

from ..errors import Error
from ..shapes.symbolic import expression
from .arithmetic import quotient
from .imperative import Array, Routine, call_routine

TIE = 1e-6
"""As in ONNX Runtime, a coordinate that float32 puts this close to a tie is that tie."""


@dataclass(frozen=True)
class Resampling:
    """One axis of a Resize, in ONNX's terms."""

    size: int
    resized: int
    mapping: str
    """The coordinate_transformation_mode."""
    region: tuple[float, float]

    def coordinate(self, at: Any, scale: Any) -> Any:
        """Where an output lies in the input. Each step rounds to float32 as ONNX Runtime's does, so ties fall alike."""
        at, (size, resized) = at.astype("float32"), (expression(n).astype("float32") for n in (self.size, self.resized))
        centred, steps, (start, end) = quotient(at + 0.5, scale) - 0.5, tirx.max(resized - 1, 1), self.region
        cropped = start * (size - 1) + quotient(at * (end - start) * (size - 1), steps)
        coordinates = {
            "align_corners": quotient(at * (size - 1), steps),
            "asymmetric": quotient(at, scale),
            "half_pixel": centred,
            "half_pixel_symmetric": size * 0.5 * (1 - quotient(resized, scale * size)) + centred,
            "pytorch_half_pixel": tirx.Select(resized > 1, centred, at),
            "tf_crop_and_resize": tirx.Select(resized > 1, cropped, (start + end) * (size - 1) * 0.5),
            "tf_half_pixel_for_nn": quotient(at + 0.5, scale),
        }
        if self.mapping not in coordinates:
            raise Error(f"its coordinate_transformation_mode {self.mapping!r} is unknown")
        return coordinates[self.mapping]

    def clamped(self, source: Any) -> Any:
        return tirx.max(tirx.min(source.astype("int32"), self.size - 1), 0)


def nearest_sources(builder: relax.BlockBuilder, axis: Resampling, scale: relax.Expr, rounding: str) -> relax.Expr:
    """The input that each output takes."""

    def nearest(code: Routine, scale: Array, sources: Array) -> None:
        with code.items(axis.resized) as (at,):
            coordinate = code.let(axis.coordinate(at, scale[0]), "coordinate")
            rest = coordinate - tirx.floor(coordinate)
            up = {"ceil": rest > 0.0, "round_prefer_ceil": rest >= 0.5 - TIE, "round_prefer_floor": rest > 0.5 + TIE}
            sources[at] = axis.clamped(
                tirx.floor(coordinate) + (up[rounding].astype("float32") if rounding in up else 0.0)
            )

    return call_routine(builder, nearest, [scale], [((axis.resized,), "int32")])[0]


def outside_mask(builder: relax.BlockBuilder, axis: Resampling, scale: relax.Expr) -> relax.Expr:
    """Which outputs lie beyond the input."""

    def outside(code: Routine, scale: Array, beyond: Array) -> None:
        with code.items(axis.resized) as (at,):
            coordinate = code.let(axis.coordinate(at, scale[0]), "coordinate")
            beyond[at] = tirx.any(coordinate < 0.0, coordinate > expression(axis.size - 1).astype("float32"))

    return call_routine(builder, outside, [scale], [((axis.resized,), "bool")])[0]


def blending_taps(
    builder: relax.BlockBuilder,
    axis: Resampling,
    scale: relax.Expr,
    reach: int,
    cubic: float | None,
    flags: Sequence[bool],
) -> list[relax.Expr]:
    """The inputs that each output reads and their weights, both of shape (outputs, 2 * reach).

    `cubic` is the coefficient of Keys' kernel, or None for a linear one. The flags are antialias and exclude_outside.
    """
    (antialias, excludes), taps = flags, 2 * reach

    def weight_at(distance: Any) -> Any:
        if cubic is None:
            return tirx.max(1 - distance, 0.0)
        near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
        far = cubic * (((distance - 5) * distance + 8) * distance - 4)
        return tirx.Select(distance <= 1.0, near, tirx.Select(distance < 2.0, far, 0.0))

    def blending(code: Routine, scale: Array, sources: Array, weights: Array) -> None:
        with code.items(axis.resized) as (at,):
            coordinate, total = (
                code.let(axis.coordinate(at, scale[0]), "coordinate"),
                code.variable(0.0, "total", "float32"),
            )
            with code.loop(taps, "tap") as tap:
                source = code.let(tirx.floor(coordinate) + (tap + 1 - reach).astype("float32"), "source")
                distance = code.let(
                    tirx.abs(source - coordinate) * (tirx.min(scale[0], 1.0) if antialias else 1.0), "distance"
                )
                inside = (axis.clamped(source).astype("float32") == source).astype("float32") if excludes else 1.0
                sources[at * taps + tap], weights[at * taps + tap] = axis.clamped(source), weight_at(distance) * inside
                total.value += weights[at * taps + tap]
            with code.loop(taps, "tap") as tap:
                weights[at * taps + tap] /= tirx.Select(total.value == 0.0, 1.0, total.value)

    return call_routine(
        builder, blending, [scale], [((axis.resized, taps), "int32"), ((axis.resized, taps), "float32")]
    )
