"""What is kept between processes to start sooner: models, lowered kernels and the driver's binaries."""

from .store import BINARIES, KERNELS, MODELS, SHELVES, Shelf, bypassed, folder, key_of, limit

__all__ = ["BINARIES", "KERNELS", "MODELS", "SHELVES", "Shelf", "bypassed", "folder", "key_of", "limit"]
