"""cuDNN, whose back end lies with its binding. Pickles look for the class here."""

from ..cudnn.batch_norm.backend import CudnnBackend

__all__ = ["CudnnBackend"]
