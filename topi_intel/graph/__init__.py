"""Relax passes: folding, layout, legalising and fusion; and the plan that is made from their result."""
