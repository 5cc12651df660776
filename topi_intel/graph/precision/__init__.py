"""Narrower types: which values become float16, and which products run on bytes."""
