"""cuDNN 9 on CuPy arrays. The library is loaded on first use."""

from .batch_norm.backend import CudnnBackend as Backend
from .conv.api import convolution_backward_data, convolution_backward_filter, convolution_forward
from .rnn.api import RNN
from .rnn.passes import RNNGradients, RNNSaved

__all__ = [
    "RNN",
    "Backend",
    "RNNGradients",
    "RNNSaved",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
]
