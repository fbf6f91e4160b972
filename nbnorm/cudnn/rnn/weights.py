"""Where each of PyTorch's parameters lies in cuDNN's flat array of weights."""

from collections.abc import Mapping
from ctypes import byref, c_void_p
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...devices import host_copy
from ...kernels.errors import BackendError
from ..arguments import Shape
from ..library import Owned, load
from .descriptors import Network
from .shapes import GATES, Parameter


class Slot(NamedTuple):
    start: int
    shape: Shape

    def within(self, flat: Any) -> Any:
        return flat[self.start : self.start + prod(self.shape)].reshape(self.shape)


def find_slots(handle: int, network: Network, weights: int) -> dict[str, Slot]:
    """`weights` is the address of a flat array, which is not read."""
    architecture, slots = network.architecture, {}
    gates = GATES[architecture.mode]
    for parameter in architecture.parameters():
        starts = [
            (_address(handle, network, weights, parameter, gate) - weights)
            // architecture.dtype.itemsize
            for gate in range(gates)
        ]
        size = prod(parameter.shape)
        if starts != list(range(starts[0], starts[0] + size, size // gates)) or starts[0] < 0:
            raise BackendError(
                f"cuDNN {load().version} does not keep the gates of {parameter.key} together, "
                f"but at {starts}; use a version that does, such as 9.19"
            )
        slots[parameter.key] = Slot(starts[0], parameter.shape)
    return slots


def flatten(state: Any, slots: dict[str, Slot], size: int, dtype: Any) -> Any:
    """A state dict as a flat host array."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a mapping, got {type(state).__name__}")
    missing = [key for key in slots if key not in state]
    unexpected = [key for key in state if key not in slots]
    if missing or unexpected:
        raise ValueError(
            f"state must have this RNN's keys; missing: {missing}, unexpected: {unexpected}"
        )
    flat = np.zeros(size, dtype)
    for key, slot in slots.items():
        values = host_copy(state[key])
        if values.dtype.kind not in "fiu":
            raise TypeError(f"state[{key!r}] must hold real numbers, got {values.dtype}")
        if values.shape != slot.shape:
            raise ValueError(f"state[{key!r}] must have shape {slot.shape}, got {values.shape}")
        with np.errstate(over="ignore"):
            slot.within(flat)[...] = values
        if (np.isinf(slot.within(flat)) & np.isfinite(values)).any():
            raise ValueError(f"state[{key!r}] must fit in {flat.dtype}, but it overflows")
    return flat


def _address(handle: int, network: Network, weights: int, parameter: Parameter, gate: int) -> int:
    """cuDNN numbers the gates as PyTorch stacks them, the input's first and then the state's."""
    library, matrix, bias = load(), c_void_p(), c_void_p()
    unread = Owned(library, "cudnnCreateTensorDescriptor", "cudnnDestroyTensorDescriptor")
    library.call(
        "cudnnGetRNNWeightParams",
        *(handle, network.pointer, parameter.sweep, network.weight_bytes, weights),
        gate + parameter.recurrent * GATES[network.architecture.mode],
        *(unread.pointer, byref(matrix), unread.pointer, byref(bias)),
    )
    return (matrix if len(parameter.shape) == 2 else bias).value or 0
