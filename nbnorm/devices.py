"""Where a layer keeps its arrays."""

import re
import sys
from typing import Any

import numpy as np

from .kernels.dtypes import FLOATS
from .kernels.tensor.array import HOST, import_cupy
from .kernels.tensor.context import CuPyContext
from .protocol import require_gpu


class Device:
    """Named "cpu", "cuda" for the current GPU, or "cuda:1". Its methods wait for the GPU."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            kind = ValueError if isinstance(name, str) else TypeError
            raise kind(f"device must be 'cpu', 'cuda' or the like of 'cuda:1', got {name!r}")
        self.ordinal = HOST
        if name != "cpu":
            require_gpu()
            runtime = import_cupy().cuda.runtime
            self.ordinal = runtime.getDevice() if name == "cuda" else int(name[len("cuda:") :])
            if self.ordinal >= (count := runtime.getDeviceCount()):
                raise ValueError(f"device must be one of the {count} GPUs here, got {name!r}")

    def __str__(self) -> str:
        return "cpu" if self.ordinal == HOST else f"cuda:{self.ordinal}"

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Any:
        host = np.full(shape, value, dtype)
        if self.ordinal == HOST:
            return host
        with CuPyContext(self.ordinal):
            array = import_cupy().empty(shape, dtype)
        self.write(array, host)
        return array

    def write(self, target: Any, host: Any) -> None:
        if self.ordinal == HOST:
            target[...] = host
            return
        # The layer's work may be queued on any stream, PyTorch's for one.
        with CuPyContext(self.ordinal):
            runtime = import_cupy().cuda.runtime
            runtime.deviceSynchronize()
            target.set(np.array(host, target.dtype, order="C"))
            runtime.deviceSynchronize()


def host_copy(value: Any) -> Any:
    """Any library's array as a new NumPy one. NumPy cannot save bfloat16, so that is widened."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor):
        value = (value.float() if _must_widen(value.dtype) else value).numpy(force=True)
    elif cupy is not None and isinstance(value, cupy.ndarray):
        with CuPyContext(value.device.id):
            cupy.cuda.runtime.deviceSynchronize()
            value = value.get()
    array = np.array(value)
    return array.astype(np.float32) if _must_widen(array.dtype) else array


def _must_widen(native_dtype: Any) -> bool:
    dtype = FLOATS.get(str(native_dtype).removeprefix("torch."))
    return dtype is not None and not dtype.in_numpy
