"""Batch, group and instance norm for NVIDIA GPUs in numba.cuda, beside cuDNN and a CPU path."""

import importlib as _importlib
import os as _os
import typing as _typing

# Installed, `kernels` lies inside this package. In a checkout it lies beside it.
if not _os.path.isdir(_os.path.join(__path__[0], "kernels")):
    __path__.append(_os.path.dirname(__path__[0]))

from . import cudnn, darknet, kernels
from .conventions import Convention
from .folding import fold
from .functional import (
    batch_norm,
    batch_norm_backward,
    batch_norm_depthwise,
    batch_norm_depthwise_backward,
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
)
from .kernels.errors import BackendError
from .layer import BatchNorm
from .results import Gradients, Saved

__all__ = [
    "BackendError",
    "BatchNorm",
    "Convention",
    "Gradients",
    "Saved",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_depthwise",
    "batch_norm_depthwise_backward",
    "cudnn",
    "darknet",
    "fold",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "kernels",
]
__version__ = "0.3.0"


if not _typing.TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> object:
        if name == "torch":  # optional, and slow to import
            return _importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
