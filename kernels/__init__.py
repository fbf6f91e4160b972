"""The compute behind nbnorm, and Darknet's ten functions by name.

    plain.py      Darknet's ten as ordinary @cuda.jit kernels: start here
    gpu/, cpu/    the tuned kernels; formulas/ is the device code that they share
    passes.py     each norm as four passes; darknet.py makes its ten functions from them
    pipeline/     how a call is planned, cached and run
    tensor/       any library's array, stream and allocator; jit/ specializes and caches kernels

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
