"""cuDNN 9 on CuPy arrays. The library is loaded on first use."""

from ..backends.cudnn import CudnnBackend as Backend
from .convolution import convolution_backward_data, convolution_backward_filter, convolution_forward
from .rnn import RNN
from .rnn_passes import RNNGradients, RNNSaved

__all__ = [
    "RNN",
    "Backend",
    "RNNGradients",
    "RNNSaved",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
]
