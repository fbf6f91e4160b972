"""PyTorch's norm layers on nbnorm's kernels: `model = nbnorm.torch.convert(model)`."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "nbnorm.torch needs PyTorch 2.10 or later; install nbnorm-cuda's [torch] extra",
        name="torch",
    ) from _error

from .conversion import convert, fusions, revert
from .functional import batch_norm, group_norm, instance_norm
from .modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from .opacus import register_with_opacus as _register_with_opacus
from .reporting.outcomes import report
from .sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "fusions",
    "group_norm",
    "instance_norm",
    "report",
    "revert",
]

_register_with_opacus()
