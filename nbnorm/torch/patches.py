"""Whether torch's code is still torch's. Our kernels stand in for that, not for a user's patch."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import batchnorm, instancenorm, normalization

from ._private import INSTANCE_NORM_METHODS, constant_when_compiled

_COMPILED = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


def is_stock(owner: Any, name: str) -> bool:
    """A function is judged by where it was defined, since a patch may be older than our import."""
    function = getattr(owner, name, None)
    if isinstance(function, _COMPILED):
        return function.__name__ == name
    if type(function) is not FunctionType:
        return False
    homes = [base.__name__ for base in owner.__mro__] if isinstance(owner, type) else [name]
    in_torch = str(function.__globals__.get("__name__")).startswith("torch.")
    return in_torch and function.__code__.co_qualname.partition(".")[0] in homes


def _original(owner: Any, name: str) -> tuple[Any, Any]:
    """The function and its code. If it is already patched, two values that match nothing."""
    function = getattr(owner, name) if is_stock(owner, name) else object()
    return function, getattr(function, "__code__", object())


def _detector(name: str, home: Any, *layers: Any) -> Callable[[], bool]:
    """A test that the layers' forward, which lies in `home`, still leads to torch's operator.

    Every call of a layer runs it, so it is straight-line code.
    """
    first, second, third = (layers * 3)[:3]
    forward, forward_code = _original(first, "forward")
    function, function_code = _original(nn.functional, name)
    operator, _ = _original(torch, name)

    @constant_when_compiled
    def is_unpatched() -> bool:
        return (
            first.forward is second.forward is third.forward is forward
            and forward.__code__ is forward_code
            and getattr(home.F, name) is function
            and function.__code__ is function_code
            and getattr(torch, name) is operator
        )

    return is_unpatched


batch_norm_is_stock = _detector(
    "batch_norm", batchnorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
)
group_norm_is_stock = _detector("group_norm", normalization, nn.GroupNorm)
instance_norm_is_stock = _detector(
    "instance_norm", instancenorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
)
IS_STOCK = {
    "batch": batch_norm_is_stock,
    "group": group_norm_is_stock,
    "instance": instance_norm_is_stock,
}
_INSTANCE_NORM_CODES = {  # by id, since code is slow to hash
    id(code): code
    for kind in (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    for _, code in (_original(kind, name) for name in INSTANCE_NORM_METHODS)
}


def instance_norm_layer_is_stock(layer: nn.Module) -> bool:
    """Its forward calls methods, which a subclass or the layer itself may have replaced."""
    for name in INSTANCE_NORM_METHODS:  # a generator would cost the host twice as much
        if name in layer.__dict__:
            return False
    return _instance_norm_class_is_stock(type(layer))


@constant_when_compiled
def _instance_norm_class_is_stock(kind: Any) -> bool:
    for name in INSTANCE_NORM_METHODS:
        if id(getattr(getattr(kind, name), "__code__", None)) not in _INSTANCE_NORM_CODES:
            return False
    return instance_norm_is_stock()
