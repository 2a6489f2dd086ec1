"""Makes trained PyTorch networks 10 to 40 times smaller."""

from . import ops

__all__ = ["ops"]
