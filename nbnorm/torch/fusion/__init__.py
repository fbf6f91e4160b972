"""`convert(fuse=True)`: trace a forward, find what can be fused, and write it anew."""

from .forward import FusedForward

__all__ = ["FusedForward"]  # pickles look for it here
