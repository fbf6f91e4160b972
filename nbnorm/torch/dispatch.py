"""Which calls our kernels take. The rest go to torch's own."""

import warnings
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ..kernels.dtypes import FLOATS
from . import _private
from ._private import dispatch_modes, in_forward_ad, in_func_transform, in_jit_trace

PLAIN = (torch.Tensor, torch.nn.Parameter)
PARAMETER_DTYPES = {  # as in torch: those of x and of its arithmetic
    getattr(torch, name): (getattr(torch, name), getattr(torch, dtype.acc.name))
    for name, dtype in FLOATS.items()
}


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


def served(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, residual: Any, training: bool, eps: float
) -> bool:
    """Whether to try our kernels. What only torch refuses must also go to torch, to be refused."""
    if not in_memory(x) or x.numel() == 0 or (training and eps == 0):
        return False
    if residual is not None and not (in_memory(residual) and _kind(residual) == _kind(x)):
        return False
    dtypes = PARAMETER_DTYPES.get(x.dtype, ())
    for tensor in (weight, bias, mean, var):
        if tensor is not None and (type(tensor) not in PLAIN or tensor.dtype not in dtypes):
            return False
    if not torch.is_inference_mode_enabled() and any(
        tensor is not None and tensor.is_inference()
        for tensor in (x, weight, bias, mean, var, residual)
    ):
        return False
    return mean is None or var is None or not (mean.requires_grad or var.requires_grad)


def _kind(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def has_memory(tensor: Any, span: int) -> bool:
    """Does its storage reach `span` elements past its first? Offloaders free and shrink them."""
    return tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + span) * tensor.itemsize


def span_of(tensor: Any) -> int:
    if tensor.numel() == 0:
        return -tensor.storage_offset()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def warn_of_refusal(norm: str, reason: str) -> None:
    warnings.warn(f"torch's {norm} norm ran in place of nbnorm's: {reason}", stacklevel=3)
