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

from . import exact_classes as _exact_classes
from .compiler.patch import patch_inductor
from .conversion import convert, fusions, revert
from .functional import batch_norm, batch_norm_depthwise, group_norm, instance_norm
from .modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from .reporting.comparison import compare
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
    "batch_norm_depthwise",
    "compare",
    "convert",
    "fusions",
    "group_norm",
    "instance_norm",
    "patch_inductor",
    "report",
    "revert",
]

_exact_classes.register_with_opacus()
_exact_classes.register_with_quantization()
