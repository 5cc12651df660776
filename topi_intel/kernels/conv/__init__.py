"""Convolutions: direct, Winograd, depthwise and transposed."""
