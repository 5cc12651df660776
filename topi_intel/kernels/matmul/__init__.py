"""Dense layers and batched matrix products."""
