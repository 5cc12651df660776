"""The converters, a family a file. Importing a file enters its operators in `table.CONVERTERS`."""

from . import (
    borrowed,
    elementwise,
    indexing,
    layers,
    norms,
    ordering,
    pools,
    quantized,
    ragged,
    reductions,
    resize,
    scatter,
    shapes,
)

__all__ = [
    "borrowed",
    "elementwise",
    "indexing",
    "layers",
    "norms",
    "ordering",
    "pools",
    "quantized",
    "ragged",
    "reductions",
    "resize",
    "scatter",
    "shapes",
]
