"""A popular forward that the tracer cannot follow, known by its fingerprint and put more simply."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..fingerprints import fingerprint
from .guards import MISSING, Guards

DENSE_LAYER = "b796d55a830aff03"


def restated(module: nn.Module, guards: Guards) -> Callable[..., Any] | None:
    """A method that does what the module's forward does with a list, while the guards hold."""
    forward = guards.member(guards.class_of(module), "forward")
    if "memory_efficient" not in vars(module) or fingerprint(forward) != DENSE_LAYER:
        return None
    guards.attribute(forward, "__code__")
    names = {"F": nn.functional, "Tensor": torch.Tensor, "isinstance": MISSING}
    same = all(guards.item(forward.__globals__, name) is value for name, value in names.items())
    checkpoints = guards.entry("{}.__dict__", module, vars(module), "memory_efficient")
    hidden = guards.member(type(module), "memory_efficient") is not MISSING
    return _dense_layer if same and not hidden and checkpoints is False else None


def _dense_layer(self: Any, features: Any) -> Any:
    """torchvision's. Its forward asks whether it was given a tensor or a list."""
    y = self.conv2(self.relu2(self.norm2(self.bn_function(features))))
    if self.drop_rate > 0:
        return nn.functional.dropout(y, p=self.drop_rate, training=self.training)
    return y
