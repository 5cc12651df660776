"""Models in, Relax out."""
