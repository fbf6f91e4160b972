"""The compute behind nbnorm, and Darknet's step kernels by name.

It imports nothing from nbnorm, so the folder also works alone.
"""

from . import cache as _cache  # noqa: F401  (first: it notes the sources before they are imported)
from .errors import BackendError
from .step_kernels import StepKernels as _StepKernels

__all__ = [
    "BackendError",
    "add_bias",
    "backward_bias",
    "backward_scale",
    "fast_mean",
    "fast_mean_delta",
    "fast_variance",
    "fast_variance_delta",
    "normalize",
    "normalize_delta",
    "scale_bias",
]

_kernels = _StepKernels()

fast_mean = _kernels.fast_mean
fast_variance = _kernels.fast_variance
normalize = _kernels.normalize
scale_bias = _kernels.scale_bias
add_bias = _kernels.add_bias
backward_bias = _kernels.backward_bias
backward_scale = _kernels.backward_scale
fast_mean_delta = _kernels.fast_mean_delta
fast_variance_delta = _kernels.fast_variance_delta
normalize_delta = _kernels.normalize_delta
