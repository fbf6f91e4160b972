"""Swaps a model's batch norm layers for ours, and back.

Only a layer's class changes, so whatever refers to the layer or its tensors stays valid.
"""

from __future__ import annotations

import logging
from typing import TypeVar

from torch import nn

from .fusion import FusedForward
from .modules import STOCK_CLASSES

Model = TypeVar("Model", bound=nn.Module)

_OUR_CLASSES = {stock: ours for ours, stock in STOCK_CLASSES.items()}
_LOG = logging.getLogger("nbnorm.torch")


def convert(model: Model, *, fuse: bool = False) -> Model:
    """Make each `torch.nn.BatchNorm1d`, `2d` and `3d` ours, in place, and return the model.

    Instances of their subclasses are left alone. With `fuse`, a layer also does the activation,
    or the add and the activation, that follow it in its parent's forward; see `fusions`.
    """
    _swap_classes(model, _OUR_CLASSES)
    if fuse:
        for name, module in model.named_modules():
            _fuse(module, name or "the model")
        for name, fused in fusions(model).items():
            _LOG.info("%s is fused with %s", name, fused)
    return model


def revert(model: Model) -> Model:
    """Make each of our layers torch's and undo any fusion, in place, and return the model."""
    _swap_classes(model, STOCK_CLASSES)
    for module in model.modules():
        if isinstance(vars(module).get("forward"), FusedForward):
            del module.forward
    return model


def fusions(model: nn.Module) -> dict[str, str]:
    """What each fused layer is fused with, by its name: `{"layer1.0.bn2": "add+relu", ...}`."""
    _check(model)
    found = {}
    for path, module in model.named_modules():
        if isinstance(forward := vars(module).get("forward"), FusedForward):
            for chain in forward.plan().chains:
                name = f"{path}.{chain.name}" if path else chain.name
                found[name] = f"add+{chain.activation}" if chain.add else chain.activation
    return found


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _swap_classes(model: nn.Module, replacements: dict[type, type]) -> None:
    _check(model)
    for module in model.modules():
        # A forward set on the instance would go on hiding the class's.
        if type(module) in replacements and "forward" not in vars(module):
            module.__class__ = replacements[type(module)]


def _fuse(module: nn.Module, name: str) -> None:
    if "forward" in vars(module) or not any(type(c) in STOCK_CLASSES for c in module.children()):
        return
    forward = FusedForward(module)
    plan = forward.plan()
    if plan.chains:
        module.forward = forward
    elif plan.obstacle:
        _LOG.info("%s is not fused: its forward cannot be traced (%s)", name, plan.obstacle)
