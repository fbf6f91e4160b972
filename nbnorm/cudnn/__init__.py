"""cuDNN 9 on CuPy arrays. The library is loaded on first use."""

import importlib as _importlib
import typing as _typing

from .batch_norm.backend import CudnnBackend as Backend

if _typing.TYPE_CHECKING:
    from .conv.api import (
        convolution_backward_data,
        convolution_backward_filter,
        convolution_forward,
    )
    from .rnn.api import RNN
    from .rnn.passes import RNNGradients, RNNSaved
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that batch norm does not wait for these."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = ".rnn.api" if name.startswith("RNN") else ".conv.api"
        return getattr(_importlib.import_module(home, __name__), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "RNN",
    "Backend",
    "RNNGradients",
    "RNNSaved",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
]
