"""cuDNN's descriptors."""

from functools import cache, lru_cache

from ..kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Dtype
from .library import Owned, load

DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 9}
NCHW, NHWC = 0, 1
RELU, PROPAGATE_NAN = 1, 1


@lru_cache(maxsize=512)
def tensor_descriptor(shape: tuple[int, int, int, int], dtype: Dtype, order: int) -> Owned:
    """`shape` is (N, C, H, W) in either order. Threads share descriptors, which never change."""
    library = load()
    descriptor = Owned(library, "cudnnCreateTensorDescriptor", "cudnnDestroyTensorDescriptor")
    library.call("cudnnSetTensor4dDescriptor", descriptor.pointer, order, DATA_TYPES[dtype], *shape)
    return descriptor


@cache
def relu_descriptor() -> Owned:
    library = load()
    descriptor = Owned(
        library, "cudnnCreateActivationDescriptor", "cudnnDestroyActivationDescriptor"
    )
    library.call("cudnnSetActivationDescriptor", descriptor.pointer, RELU, PROPAGATE_NAN, 0.0)
    return descriptor
