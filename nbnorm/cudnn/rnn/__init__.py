"""cuDNN's recurrent networks."""

from .api import RNN

__all__ = ["RNN"]  # pickles look for it here
