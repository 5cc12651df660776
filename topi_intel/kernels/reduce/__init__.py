"""Reductions, norms, softmax and pools."""
