"""Swaps a model's batch norm layers for ours, and back.

Only a layer's class changes, so whatever refers to the layer or its tensors stays valid.
"""

import logging
import warnings
from typing import Any, TypeVar

from torch import nn

from . import classes, copies
from ._private import BatchNormBase
from .fusion.forward import FusedForward, Plan, plan_of
from .modules import STOCK_CLASSES
from .sync import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_LOG = logging.getLogger("nbnorm.torch")


def convert(
    model: Model,
    *,
    fuse: bool = False,
    sync: bool = False,
    process_group: Any = None,
    keep_when_compiled: bool = False,
) -> Model:
    """Make each of torch's batch norm layers ours, in place, and return the model.

    A layer with a forward of its own is left alone. With `fuse`, a layer also does the activation,
    or the add and the activation, that follow it in its parent's forward; see `fusions`. With
    `sync`, each becomes a `SyncBatchNorm` over `process_group`, and those are never fused.
    With `keep_when_compiled`, `torch.compile` gets our kernels rather than torch's batch norm.
    """
    _check(model)
    if process_group is not None and not sync:
        raise ValueError("process_group goes with sync=True, got sync=False")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, BatchNormBase)}
    obstacles = {name: why for name, m in layers.items() if (why := classes.obstacle(m))}
    if sync:
        for name, why in obstacles.items():
            if not isinstance(layers[name], nn.SyncBatchNorm):
                message = f"{name or 'the model'} stays unsynchronised: it {why}"
                warnings.warn(message, stacklevel=2)
        _unfuse(model)
    for name, layer in layers.items():
        if name in obstacles:
            continue
        if sync:
            classes.make_synchronised(layer, process_group)
        else:
            classes.make_ours(layer)
        if keep_when_compiled:
            layer.keep_when_compiled = True
        if fuse and isinstance(layer, nn.SyncBatchNorm):
            _LOG.info("%s is not fused: it is synchronised", name or "the model")
    if fuse:
        for name, module in model.named_modules():
            _fuse(module, name or "the model")
        for name, fused in fusions(model).items():
            _LOG.info("%s is fused with %s", name, fused)
    return model


def _convert_sync_batchnorm(cls: type, module: Model, process_group: Any = None) -> Model:
    """`convert(module, sync=True, process_group=process_group)`."""
    return convert(module, sync=True, process_group=process_group)


# It overrides torch's class method here, since the layers' modules do not import this one.
SyncBatchNorm.convert_sync_batchnorm = classmethod(_convert_sync_batchnorm)


def revert(model: Model) -> Model:
    """Give each of our layers the class that it had, or torch's, and undo any fusion, in place."""
    _check(model)
    for module in model.modules():
        classes.restore(module)
    _unfuse(model)
    return model


def fusions(model: nn.Module) -> dict[str, str]:
    """What each fused layer is fused with, by its name: `{"layer1.0.bn2": "add+relu", ...}`."""
    _check(model)
    found = {}
    for path, module in model.named_modules():
        forward = vars(module).get("forward")
        in_use = isinstance(forward, FusedForward) or hasattr(forward, "__wrapped__")
        if in_use and (plan := plan_of(module)):
            for chain in plan.chains:
                name = f"{path}.{chain.name}" if path else chain.name
                found[name] = f"add+{chain.activation}" if chain.add else chain.activation
    return found


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        copies.release(module)


def _fuse(module: nn.Module, name: str) -> None:
    if "forward" in vars(module) or not any(type(c) in STOCK_CLASSES for c in module.children()):
        return
    plan = Plan(module)
    if plan.chains:
        module.forward = FusedForward(module)
        vars(module)[copies.PLAN] = plan
    elif plan.obstacle:
        _LOG.info("%s is not fused: its forward cannot be traced (%s)", name, plan.obstacle)
