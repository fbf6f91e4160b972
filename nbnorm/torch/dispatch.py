"""Which calls our kernels take. The rest go to torch's own batch norm."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.autograd import forward_ad

from ..kernels.dtypes import FLOATS

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PARAMETER_DTYPES = {  # as in torch: those of x and of its arithmetic
    getattr(torch, name): (getattr(torch, name), getattr(torch, dtype.real.name))
    for name, dtype in FLOATS.items()
}


def torch_is_watching() -> bool:
    """Is something recording or transforming torch's operators? It would not see our kernels."""
    return (
        torch.compiler.is_compiling()  # first, so that the compiler need not trace the others
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def in_memory(tensor: Any) -> bool:
    """Does the tensor's address hold its values, on a device of ours?"""
    return (
        type(tensor) in _PLAIN
        and (tensor.is_cuda or tensor.is_cpu)
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
    )


def served(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, residual: Any, training: bool, eps: float
) -> bool:
    """Whether to try our kernels. What only torch refuses must also go to torch, to be refused."""
    if not in_memory(x) or x.numel() == 0 or (training and eps == 0):
        return False
    if residual is not None and not (in_memory(residual) and _kind(residual) == _kind(x)):
        return False
    dtypes = _PARAMETER_DTYPES.get(x.dtype, ())
    for tensor in (weight, bias, mean, var):
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.dtype not in dtypes):
            return False
    return mean is None or var is None or not (mean.requires_grad or var.requires_grad)


def _kind(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def warn_of_refusal(reason: str) -> None:
    warnings.warn(f"torch's batch norm ran in place of nbnorm's: {reason}", stacklevel=3)
