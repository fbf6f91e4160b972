"""Swaps a model's batch norm layers for ours, and back.

Only a layer's class changes, so whatever refers to the layer or its tensors stays valid.
"""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from .modules import BatchNorm1d, BatchNorm2d, BatchNorm3d

Model = TypeVar("Model", bound=nn.Module)

_OURS = {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def convert(model: Model) -> Model:
    """Make each `torch.nn.BatchNorm1d`, `2d` and `3d` ours, in place, and return the model.

    Instances of their subclasses are left alone.
    """
    return _swap_classes(model, _OURS)


def revert(model: Model) -> Model:
    """Make each of our layers torch's, in place, and return the model."""
    return _swap_classes(model, _STOCK)


def _swap_classes(model: Model, replacements: dict[type, type]) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        # A forward set on the instance would go on hiding the class's.
        if type(module) in replacements and "forward" not in vars(module):
            module.__class__ = replacements[type(module)]
    return model
