"""The compute behind nbnorm, and Darknet's step kernels by name.

It imports nothing from nbnorm, so the folder also works alone.
"""

from .darknet import (
    add_bias,
    backward_bias,
    backward_scale,
    fast_mean,
    fast_mean_delta,
    fast_variance,
    fast_variance_delta,
    normalize,
    normalize_delta,
    scale_bias,
)
from .errors import BackendError
from .jit import cache as _cache  # noqa: F401  (first: it notes the sources before they are imported)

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
