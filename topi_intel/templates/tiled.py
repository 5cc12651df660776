"""The base of templates on the vector units."""

from ..kernels.gemm.simd import Nest, TileConfig, Tiled

__all__ = ["Nest", "TileConfig", "Tiled"]
