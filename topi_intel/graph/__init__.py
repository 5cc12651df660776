"""Relax passes: folding, layout, legalising and fusion."""
