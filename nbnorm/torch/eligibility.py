"""Which calls our kernels take. The rest go to torch's own, each for a reason that `report` gives.

A call that only torch refuses must also go to torch, to be refused.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ..kernels import convolution
from ..kernels.dtypes import FLOATS
from ..kernels.errors import BackendError
from ..kernels.tensor.array import as_array
from ..spec import NormSpec, Operands
from . import _private
from ._private import dispatch_modes, in_forward_ad, in_func_transform, in_jit_trace

PLAIN = (torch.Tensor, torch.nn.Parameter)
PARAMETER_DTYPES = {  # as in torch: those of x and of its arithmetic
    getattr(torch, name): (getattr(torch, name), getattr(torch, dtype.acc.name))
    for name, dtype in FLOATS.items()
}
SUBCLASS = "it is given a tensor subclass"  # which an `Interception` can bring to our kernels
PATCHED = "torch's code for it is patched or overridden"


class Refusal(str):
    """A reason that is the planner's own error. If torch then takes the call, we warn of it."""


def torch_is_watching() -> bool:
    """Is something recording or transforming torch's operators? It would not see our kernels."""
    return (
        is_dynamo_compiling()  # first, so that the compiler need not trace the others
        or in_func_transform()
        or dispatch_modes() > 0  # torch.export's too
        or in_jit_trace()
        or in_forward_ad()
        or (has_torch_function((None,)) and not _private.only_the_default_device_mode())
    )


def in_memory(tensor: Any) -> bool:
    """Does the tensor's address hold its values, on a device of ours?"""
    return (
        type(tensor) in PLAIN
        and (tensor.is_cuda or tensor.is_cpu)
        and _private.has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or _private.is_zero_tensor(tensor))
    )


def only_overrides_functions(value: Any) -> bool:
    """Is it of a tensor subclass that leaves dispatch, and so its memory, to torch?"""
    if type(value) in PLAIN or not isinstance(value, Tensor):
        return False
    return type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def unwrapped(value: Any) -> Any:
    """A plain alias of such a tensor. Any other value as it is."""
    is_dense = only_overrides_functions(value) and _private.has_storage(value)
    return Tensor.as_subclass(value, Tensor) if is_dense else value


def readable(tensor: Tensor, name: str) -> Tensor:
    """The same values where our kernels can read them, for a call that cannot go to torch."""
    plain, kind = unwrapped(tensor), type(tensor)
    if type(plain) in PLAIN and _private.has_storage(plain):
        lazy = plain.is_neg() or _private.is_zero_tensor(plain)
        if in_memory(plain := plain.clone() if lazy else plain):
            return plain
    raise TypeError(
        f"{name} must be a strided tensor with memory of its own to be synchronised, got a "
        f"{kind.__name__} that is sparse, nested, wrapped, or being traced or mapped"
    )


def obstacle(spec: NormSpec, operands: Operands) -> str | None:
    """Why the call is one for torch, if it is."""
    x, residual = operands.x, operands.residual
    statistics = [t for t in (operands.running_mean, operands.running_var) if t is not None]
    per_channel = [t for t in (operands.weight, operands.bias) if t is not None] + statistics
    tensors = [x, *per_channel, *(t for t in (residual, operands.filters) if t is not None)]
    if not all(map(in_memory, tensors)):
        if all(in_memory(unwrapped(each)) for each in tensors):
            return SUBCLASS
        return "it is given other than plain, dense tensors on the CPU or a CUDA device"
    if x.numel() == 0:
        return "its input is empty"
    if (spec.training and spec.eps == 0) or (
        spec.momentum is None and operands.num_batches_tracked is None
    ):
        return "its eps is 0, or it has no momentum"
    if spec.activation == "leaky_relu" and spec.negative_slope == 0:
        return "a leaky ReLU of slope 0 passes on an infinite gradient, and our ReLU does not"
    if residual is not None and kind_of(residual) != kind_of(x):
        return "the other addend has another shape, dtype or device"
    if any(each.dtype not in PARAMETER_DTYPES.get(x.dtype, ()) for each in per_channel):
        return f"its parameters' dtype does not go with an input of {x.dtype}"
    if not torch.is_inference_mode_enabled() and any(each.is_inference() for each in tensors):
        return "it is given an inference tensor outside inference mode"
    if any(each.requires_grad for each in statistics):
        return "its running statistics require a gradient"
    if operands.filters is not None and not _takes_convolution(spec, x, operands.filters):
        return "the kernels do not take this convolution"
    return None if spec.norm == "batch" else _obstacle_to_groups(spec, x, per_channel)


def _takes_convolution(spec: NormSpec, x: Tensor, filters: Tensor) -> bool:
    try:
        arrays = as_array(x, "x"), as_array(filters, "filters")
        convolution.checked(*arrays, spec.channel_axis, spec.stride, spec.activation)
    except (BackendError, TypeError, ValueError):
        return False
    return convolves_on(x)


def convolves_on(x: Tensor) -> bool:
    """Whether the depthwise kernels take its device and dtype."""
    return x.is_cuda and str(x.dtype).removeprefix("torch.") in convolution.DTYPES


def _obstacle_to_groups(spec: NormSpec, x: Tensor, per_channel: list[Tensor]) -> str | None:
    if x.ndim < (2 if spec.norm == "group" else 3):
        return "its input has too few axes"
    if any(each.ndim != 1 or each.dtype != per_channel[0].dtype for each in per_channel):
        return "its parameters are not flat, or have two dtypes"
    groups: Any = spec.num_groups if spec.norm == "group" else x.shape[1]
    return "each group has one value" if spec.training and x.numel() <= len(x) * groups else None


def kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
