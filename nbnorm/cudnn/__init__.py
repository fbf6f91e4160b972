"""cuDNN 9 on CuPy arrays. The library is loaded on first use."""

from ..backends.cudnn import CudnnBackend as Backend

__all__ = ["Backend"]
