"""Whether torch's code is still torch's. Our kernels stand in for that, not for a user's patch."""

from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import nn
from torch.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, functional
from torch.nn.modules import batchnorm, instancenorm, normalization

from ._private import INSTANCE_NORM_METHODS, BatchNormBase, constant_when_compiled
from .guards import MISSING, Guards

_COMPILED = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


def is_stock(owner: Any, name: str) -> bool:
    """Judged by where it was defined, since a patch may be older than our import."""
    function = getattr(owner, name, None)
    if isinstance(function, _COMPILED):
        return function.__name__ == name
    if type(function) is not FunctionType:
        return False
    homes = [base.__name__ for base in owner.__mro__] if isinstance(owner, type) else [name]
    in_torch = str(function.__globals__.get("__name__")).startswith("torch.")
    return in_torch and function.__code__.co_qualname.partition(".")[0] in homes


def stays_stock(guards: Guards, owner: Any, *names: str) -> bool:
    """Are those of the names that exist torch's own? The guards keep the answer true."""
    return all(guards.attribute(owner, name) is MISSING or is_stock(owner, name) for name in names)


def _own(owner: Any, name: str) -> tuple[Any, Any]:
    if not is_stock(owner, name):
        return MISSING, MISSING
    function = getattr(owner, name)
    return function, getattr(function, "__code__", None)


_FORWARD, _FORWARD_CODE = _own(BatchNormBase, "forward")
_SYNC_FORWARD, _SYNC_FORWARD_CODE = _own(nn.SyncBatchNorm, "forward")
_FUNCTIONAL, _FUNCTIONAL_CODE = _own(functional, "batch_norm")
_OPERATOR, _ = _own(torch, "batch_norm")


@constant_when_compiled
def batch_norm_is_stock() -> bool:
    """From the layers' forward down to the operator."""
    return (
        BatchNorm2d.forward is BatchNorm1d.forward is BatchNorm3d.forward is _FORWARD
        and _FORWARD.__code__ is _FORWARD_CODE
        and batchnorm.F.batch_norm is _FUNCTIONAL
        and _FUNCTIONAL.__code__ is _FUNCTIONAL_CODE
        and torch.batch_norm is _OPERATOR
    )


@constant_when_compiled
def sync_batch_norm_is_stock() -> bool:
    forward = nn.SyncBatchNorm.forward
    return forward is _SYNC_FORWARD and forward.__code__ is _SYNC_FORWARD_CODE


@constant_when_compiled
def group_norm_is_stock() -> bool:
    return _group_norm_holds()


def instance_norm_is_stock(layer: nn.Module) -> bool:
    """Its forward calls methods, which a subclass or the layer itself may have replaced."""
    for name in INSTANCE_NORM_METHODS:  # a generator would cost the host twice as much
        if name in layer.__dict__:
            return False
    return _instance_norm_class_is_stock(type(layer))


def instance_norm_function_is_stock() -> bool:
    return _instance_norm_holds()


@constant_when_compiled
def _instance_norm_class_is_stock(kind: Any) -> bool:
    return _instance_norm_holds() and _methods_hold(kind)()


def _stock_down_to(operator: str, home: Any, *layers: type) -> Callable[[], bool]:
    """Whether these layers' forward, which lies in `home`, still leads to torch's operator."""
    guards = Guards()
    stock = (
        guards.attribute(home, "F") is functional
        and all(stays_stock(guards, layer, "forward") for layer in layers)
        and all(stays_stock(guards, library, operator) for library in (functional, torch))
    )
    return guards.compile() if stock else lambda: False


@lru_cache(maxsize=64)
def _methods_hold(kind: type) -> Callable[[], bool]:
    guards = Guards()
    return guards.compile() if stays_stock(guards, kind, *INSTANCE_NORM_METHODS) else lambda: False


_group_norm_holds = _stock_down_to("group_norm", normalization, nn.GroupNorm)
_instance_norm_holds = _stock_down_to(
    "instance_norm", instancenorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
)
