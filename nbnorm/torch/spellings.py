"""Which of our activations a call to one of torch's functions computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.formulas.activations import activations
from .stock import is_stock


class Activation(NamedTuple):
    name: str | None  # None for a call that returns its input
    slope: float = 0.0

    @property
    def takes_residual(self) -> bool:
        return activations(self.slope)[self.name].takes_residual

    def apply(self, z: Tensor) -> Tensor:
        """With torch's own function. Dynamo in torch 2.10 cannot trace a tuple's `__call__`."""
        if self.name == "leaky_relu":
            return functional.leaky_relu(z, self.slope)
        return getattr(functional, self.name)(z) if self.name else z


IDENTITY = Activation(None)


class Spelling(NamedTuple):
    activation: Activation
    function: str  # its name in torch
    in_place: bool


Meaning = tuple[Activation | None, bool]  # and whether the call was told to work in place


def _simply(name: str) -> Callable[..., Meaning]:
    return lambda inplace=False: (Activation(name), inplace)


def _leaky_relu(negative_slope: Any = 0.01, inplace: Any = False) -> Meaning:
    return Activation("leaky_relu", float(negative_slope)), inplace


def _hardtanh(min_val: Any = -1, max_val: Any = 1, inplace: Any = False) -> Meaning:
    return Activation("relu6") if (min_val, max_val) == (0, 6) else None, inplace


def _dropout(p: Any = 0.5, training: Any = True, inplace: Any = False) -> Meaning:
    return IDENTITY if p == 0 or (training is False and 0 <= p <= 1) else None, inplace


# Each takes the arguments that torch's function does, after the input.
_MEANINGS: dict[str, Callable[..., Meaning]] = {
    **{name: _simply(name) for name in ("relu", "relu6", "hardswish", "silu", "mish")},
    "relu_": lambda: (Activation("relu"), True),
    "leaky_relu": _leaky_relu,
    "leaky_relu_": lambda negative_slope=0.01: _leaky_relu(negative_slope, True),
    "hardtanh": _hardtanh,
    "gelu": lambda *, approximate="none": (
        Activation("gelu") if approximate == "none" else None,
        False,
    ),
    "dropout": _dropout,
}


def spelling_of(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Spelling | None:
    """`target` is a function or a tensor method's name, and `args` begins with the input."""
    name, options = _name_of(target), [*args[1:], *kwargs.values()]
    if name is None or not args or any(type(o) not in (bool, int, float, str) for o in options):
        return None
    if options and target in ("relu", torch.relu):  # unlike F.relu, they have none
        return None
    try:
        activation, in_place = _MEANINGS[name](*args[1:], **kwargs)
    except (TypeError, ValueError):  # torch will word the error
        return None
    return None if activation is None else Spelling(activation, name, bool(in_place))


def _name_of(target: Any) -> str | None:
    for name in "relu", "relu_":
        if (type(target) is str and target == name) or target is getattr(torch, name):
            return name if is_stock(Tensor if type(target) is str else torch, name) else None
    found = (name for name in _MEANINGS if target is getattr(functional, name))
    return next((name for name in found if is_stock(functional, name)), None)
