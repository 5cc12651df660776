"""The converters, a family a file. Importing a file enters its operators in `table.CONVERTERS`."""

from . import (
    borrowed,
    elementwise,
    gathers,
    indexing,
    layers,
    norms,
    ordering,
    pools,
    quantized,
    ragged,
    reductions,
    regions,
    resize,
    scatter,
    shapes,
)

__all__ = [
    "borrowed",
    "elementwise",
    "gathers",
    "indexing",
    "layers",
    "norms",
    "ordering",
    "pools",
    "quantized",
    "ragged",
    "reductions",
    "regions",
    "resize",
    "scatter",
    "shapes",
]
