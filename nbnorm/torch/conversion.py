"""Swaps a model's batch norm layers for ours, and back.

Only a layer's class changes, so whatever refers to the layer or its tensors stays valid.
"""

import logging
import warnings
from typing import Any, TypeVar

from torch import nn

from . import classes, copies
from ._private import BatchNormBase
from .foreign import Activating, Foreign
from .fusion.forward import FusedForward, Plan, plan_of
from .modules import STOCK_CLASSES, OnOurKernels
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

    So do timm's `BatchNormAct2d` and the frozen layers of torchvision, timm and transformers. Any
    other with a forward of its own is left alone. With `fuse`, a layer also does the activation,
    or the add and the activation, that follow it in its parent's forward; see `fusions`. With
    `sync`, each becomes a `SyncBatchNorm` over `process_group`, and those are never fused.
    With `keep_when_compiled`, `torch.compile` gets our kernels rather than torch's batch norm.

    Example:
        >>> from torch import nn
        >>> model = convert(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), fuse=True)
        >>> fusions(model)
        {'0': 'relu'}
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group goes with sync=True, got sync=False")
    layers = {name: m for name, m in model.named_modules() if classes.is_batch_norm(m)}
    if sync:
        _unfuse(model)
        layers = {name: m for name, m in layers.items() if isinstance(m, BatchNormBase)}
    obstacles = {name: why for name, m in layers.items() if (why := classes.obstacle(m, sync))}
    if sync:
        for name, why in obstacles.items():
            if not isinstance(layers[name], nn.SyncBatchNorm):
                message = f"{name or 'the model'} stays unsynchronised: it {why}"
                warnings.warn(message, stacklevel=2)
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
    if not sync:
        _warn_if_none_is_ours(model)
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
    """Give each of our layers the class that it had, or torch's, and undo any fusion, in place.

    Example:
        >>> from torch import nn
        >>> type(revert(convert(nn.BatchNorm2d(8)))) is nn.BatchNorm2d
        True
    """
    check_model(model)
    _unfuse(model)
    for module in model.modules():
        classes.restore(module)
    return model


def fusions(model: nn.Module) -> dict[str, str]:
    """What each fused layer is fused with, by its name: `{"layer1.0.bn2": "add+relu", ...}`."""
    check_model(model)
    found = {}
    for path, module in model.named_modules():
        forward = vars(module).get("forward")
        in_use = isinstance(forward, FusedForward) or hasattr(forward, "__wrapped__")
        if in_use and (plan := plan_of(module)):
            for chain in plan.chains:
                name = ".".join(filter(None, (path, chain.name)))
                found[name] = f"{'add+' if chain.add else ''}{chain.activation.name}"
    return found


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _warn_if_none_is_ours(model: nn.Module) -> None:
    layers = [m for m in model.modules() if classes.looks_like_batch_norm(m)]
    if layers and not any(isinstance(layer, OnOurKernels | Foreign) for layer in layers):
        warnings.warn(
            f"nbnorm converted none of this model's {len(layers)} batch norm layers: "
            f"{type(layers[0]).__name__} {classes.obstacle(layers[0])}. "
            "nbnorm.torch.report says what can be done",
            stacklevel=3,
        )


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        copies.release(module)


def _fuse(module: nn.Module, name: str) -> None:
    has_a_layer = any(type(child) in STOCK_CLASSES for child in module.children())
    if "forward" in vars(module) or not (has_a_layer or isinstance(module, Activating)):
        return
    plan = Plan(module)
    if plan.chains:
        module.forward = FusedForward(module)
        vars(module)[copies.PLAN] = plan
    elif plan.obstacle:
        _LOG.info("%s is not fused: its forward cannot be traced (%s)", name, plan.obstacle)
