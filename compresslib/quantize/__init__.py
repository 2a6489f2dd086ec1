"""Tensors in, codes out. Nothing here knows about modules."""
