"""Hands arrays to a function as its own library's, and takes its results back as NumPy's."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ...kernels import checks
from ...kernels.dtypes import FLOATS
from ...protocol import require_gpu
from .transfer import to_host

DEVICES = ("cpu", "cuda")
LIBRARIES = ("torch", "jax")


def converter(arrays: str | None, device: str, dtypes: Sequence[str]) -> Callable[[Any], Any]:
    """What turns a NumPy array, or on "cuda" a CuPy array, into one of the library `arrays`."""
    if device not in DEVICES:
        raise ValueError(f"device must be 'cpu' or 'cuda', got {device!r}")
    if arrays is not None:
        checks.one_of(arrays, "arrays", LIBRARIES)
    if device == "cuda":
        require_gpu()
    if arrays is None:
        return lambda array: array
    library = import_module(arrays)
    if arrays == "torch":
        return partial(_as_torch, library, device)
    if "float64" in dtypes and not library.config.jax_enable_x64:
        raise ValueError("dtypes must not hold float64 without JAX_ENABLE_X64=1: JAX narrows it")
    place = library.devices(device)[0]
    return lambda array: library.device_put(to_host(array).copy(), place)


def as_numpy(value: Any) -> Any:
    """None if it is no array."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        dtype = FLOATS.get(str(tensor.dtype).removeprefix("torch."))
        if dtype and not dtype.in_numpy:
            return tensor.float().numpy().astype(dtype.numpy)
        return tensor.numpy()
    if cupy and isinstance(value, cupy.ndarray):
        return to_host(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    if cupy and hasattr(value, "__cuda_array_interface__"):
        return to_host(cupy.asarray(value))
    if hasattr(value, "__dlpack__"):
        on_host = value.__dlpack_device__()[0] == 1
        return (
            np.from_dlpack(value) if on_host else to_host(import_module("cupy").from_dlpack(value))
        )
    return None


def _as_torch(torch: Any, device: str, array: Any) -> Any:
    """It shares the array's memory, and so its guard bands."""
    if array.dtype.name == "bfloat16":
        return torch.as_tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.as_tensor(array, device=device)
