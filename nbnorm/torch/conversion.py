"""Swaps a model's norm layers for ours, and back.

Only a layer's class changes, so whatever refers to the layer or its tensors stays valid.
"""

import logging
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from . import classes, copies
from ._private import BatchNormBase
from .classes import check_model
from .foreign import Activating
from .fusion.forward import FusedForward, FusedTrace, fusion_of
from .modules import STOCK_CLASSES
from .sync import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_LOG = logging.getLogger("nbnorm.torch")


def convert(
    model: Model,
    *,
    norms: str | Sequence[str] = "batch",
    fuse: bool = False,
    sync: bool = False,
    process_group: Any = None,
    keep_when_compiled: bool = False,
) -> Model:
    """Make each of torch's batch norm layers ours, in place, and return the model.

    So do timm's `BatchNormAct2d` and the frozen layers of torchvision, timm and transformers. Any
    other with a forward of its own is left alone. With `fuse`, a layer also does the activation,
    or the add and the activation, that follow it in its parent's forward; see `fusions`. With
    `sync`, each becomes a `SyncBatchNorm` over `process_group`.
    With `keep_when_compiled`, `torch.compile` gets our kernels rather than torch's batch norm.

    `norms` may also be "all", or some of "batch", "group" and "instance". The last two must be
    asked for, since ours give a result in x's dtype and layout where torch's may not.

    Example:
        >>> from torch import nn
        >>> model = convert(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), fuse=True)
        >>> fusions(model)
        {'0': 'relu'}
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group goes with sync=True, got sync=False")
    asked = _chosen(norms)
    if sync and "batch" not in asked:
        raise ValueError(f'sync=True needs "batch" among the norms, got {norms!r}')
    taken = []  # all first, so that a warning which is an error leaves no layer converted
    for name, layer in model.named_modules():
        norm = classes.norm_of(layer)
        if norm in asked and _can_take(layer, name, sync and norm == "batch"):
            taken.append((layer, norm))
    for layer, norm in taken:
        if sync and norm == "batch":
            classes.make_synchronised(layer, process_group)
        else:
            classes.make_ours(layer)
        if keep_when_compiled and norm == "batch":
            layer.keep_when_compiled = True
    for norm in asked:
        if not (sync and norm == "batch"):
            _warn_if_none_is_ours(model, norm)
    _warn_if_none_was_asked_for(model, asked)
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
    """What each fused layer is fused with, such as "silu" or "add+relu", by the layer's name.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.BatchNorm2d(8))
        >>> fusions(convert(model, fuse=True))
        {'0': 'silu'}
    """
    check_model(model)
    found = {}
    for path, module in model.named_modules():
        forward = vars(module).get("forward")
        in_use = isinstance(forward, FusedForward) or hasattr(forward, "__wrapped__")
        if in_use and (fusion := fusion_of(module)):
            for name, fused in fusion.fused.items():
                found[".".join(filter(None, (path, name)))] = fused
    return found


def _chosen(norms: Any) -> list[str]:
    if norms == "all":
        return list(classes.NORMS)
    given = list(norms) if isinstance(norms, tuple | list | set) else [norms]
    if not given or not all(norm in tuple(classes.NORMS) for norm in given):
        raise ValueError(
            f"norms must be 'all', or one or a tuple of {tuple(classes.NORMS)}, got {norms!r}"
        )
    return [norm for norm in classes.NORMS if norm in given]


def _can_take(layer: nn.Module, name: str, sync: bool) -> bool:
    if sync and not isinstance(layer, BatchNormBase):  # a frozen one has nothing to share
        return False
    why = classes.obstacle(layer)
    if why and sync and not isinstance(layer, nn.SyncBatchNorm):
        warnings.warn(f"{name or 'the model'} stays unsynchronised: it {why}", stacklevel=3)
    return why is None


def _warn_if_none_is_ours(model: nn.Module, norm: str) -> None:
    layers = [m for m in model.modules() if classes.apparent_norm(m) == norm]
    if layers and not any(map(classes.is_ours, layers)):
        warnings.warn(
            f"nbnorm converted none of this model's {len(layers)} {norm} norm layers: "
            f"{type(layers[0]).__name__} {classes.obstacle(layers[0])}. "
            "nbnorm.torch.report says what can be done",
            stacklevel=3,
        )


def _warn_if_none_was_asked_for(model: nn.Module, asked: list[str]) -> None:
    norms = {m: classes.apparent_norm(m) for m in model.modules()}
    layers = [m for m, norm in norms.items() if norm or classes.is_another_norm(m)]
    if layers and not any(classes.is_ours(m) or norms[m] in asked for m in layers):
        kinds = ", ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
        advice = 'pass norms="all"' if any(norms.values()) else "it has no such norm"
        message = f"nbnorm converted none of this model's {len(layers)} norm layers ({kinds})"
        warnings.warn(f"{message}: {advice}", stacklevel=3)


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        copies.release(module)


def _fuse(module: nn.Module, name: str) -> None:
    has_a_layer = any(type(child) in STOCK_CLASSES for child in module.children())
    if "forward" in vars(module) or not (has_a_layer or isinstance(module, Activating)):
        return
    fusion = FusedTrace(module)
    if fusion.fused:
        copies.release(module)  # in case its `forward` was deleted
        FusedForward(module)
        vars(module).fusion = fusion
    elif fusion.obstacle:
        _LOG.info("%s is not fused: its forward cannot be traced (%s)", name, fusion.obstacle)
