"""The class that a layer has once it is converted, and the one that it had before."""

import re
from functools import cache
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ._private import BatchNormBase, is_lazy
from .copies import Bound, loaded_first
from .foreign import Foreign, NormAct, SyncedNormAct, stand_in_for
from .modules import STOCK_CLASSES, OnOurKernels, StandIn
from .sync import SyncBatchNorm

NORMS = {
    "batch": (BatchNormBase,),
    "group": (nn.GroupNorm,),
    "instance": (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
}
OUR_CLASSES = {stock: ours for ours, stock in STOCK_CLASSES.items()}  # by torch's
_KNOWN = (*(kinds[0] for kinds in NORMS.values()), nn.SyncBatchNorm, StandIn, SyncBatchNorm)
_NORM_IN_A_NAME = re.compile(r"(?!_).*norm(?!al).*", re.IGNORECASE)
_BEFORE_SYNC = "_nbnorm_class_before_sync"  # on the layer, so that copies have it too


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def norm_of(module: nn.Module) -> str | None:
    """Which of the `NORMS` it is, if it is one of torch's, or another library's that we know."""
    for norm, kinds in NORMS.items():
        if isinstance(module, kinds):
            return norm
    return "batch" if isinstance(module, Foreign) or stand_in_for(type(module)) else None


def apparent_norm(module: nn.Module) -> str | None:
    """For messages only: a name says nothing of what a layer computes."""
    by_name = "BatchNorm" in type(module).__name__ and hasattr(module, "running_var")
    if "InstanceNorm" in type(module).__name__ and is_lazy(module):
        return "instance"
    return norm_of(module) or ("batch" if by_name else None)


def is_another_norm(module: nn.Module) -> bool:
    """Such as layer or RMS norm, which we do not have. It goes by the name, and is for messages."""
    if apparent_norm(module) or not _NORM_IN_A_NAME.fullmatch(type(module).__name__):
        return False
    children = list(module.modules())[1:]  # a block with a norm in it may be named after that
    return not any(
        _NORM_IN_A_NAME.fullmatch(type(each).__name__) or [*each.parameters()] for each in children
    )


def is_ours(layer: nn.Module) -> bool:
    return isinstance(layer, StandIn | Foreign)


def obstacle(layer: nn.Module) -> str | None:
    """Why the layer must keep its class, if it must."""
    kind: Any = type(layer)
    foreign = isinstance(layer, Foreign) or stand_in_for(kind)
    patched = "forward" in vars(layer) and not isinstance(layer.forward, Bound)
    if patched or not (
        foreign
        or all(
            any(getattr(kind, name) is getattr(known, name) for known in _KNOWN)
            for name in ("forward", "__call__")
        )
    ):
        return "has a forward of its own"
    if is_lazy(layer):
        return "is lazy and has not run"
    if is_parametrized(layer):  # torch keeps the parametrizations on the layer's class
        return "is parametrized"
    return None


def make_ours(layer: nn.Module) -> None:
    kind: type = type(layer)
    if is_ours(layer):
        return
    if foreign := stand_in_for(kind):
        layer.__class__ = _derived(kind, foreign)
    else:
        known = (OUR_CLASSES[base] for base in kind.__mro__ if base in OUR_CLASSES)
        ours = next(known, OnOurKernels)
        layer.__class__ = ours if kind in OUR_CLASSES else _derived(kind, ours)


def make_synchronised(layer: nn.Module, process_group: Any) -> None:
    """A layer that has a group keeps it, unless another is given."""
    if isinstance(layer, nn.SyncBatchNorm):
        make_ours(layer)
    else:
        kind = STOCK_CLASSES.get(type(layer), type(layer))
        timms = isinstance(layer, NormAct) or stand_in_for(kind)
        ours = SyncedNormAct if timms else SyncBatchNorm
        layer.__class__ = ours if kind in OUR_CLASSES else _derived(kind, ours)
        vars(layer).update({_BEFORE_SYNC: kind, "process_group": None})
    if process_group is not None:
        layer.process_group = process_group


def restore(layer: nn.Module) -> None:
    kind = type_before_parametrizations(layer)
    original = STOCK_CLASSES.get(kind)
    if original is None or "forward" in vars(layer):  # that may be bound to our class's
        return
    if _BEFORE_SYNC in vars(layer):
        original = vars(layer).pop(_BEFORE_SYNC)
        del layer.process_group
    vars(layer).pop("keep_when_compiled", None)
    if is_parametrized(layer):  # a new class, since the layer's copies share torch's
        original = type(f"Parametrized{original.__name__}", (original,), dict(vars(type(layer))))
    layer.__class__ = original


@cache
def _derived(theirs: type, ours: type) -> type:
    """A user's subclass with our forward behind it, so that all that it overrides still counts."""

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (theirs, ours), layer.__getstate__()  # pickle cannot find it by name

    members = {"__reduce_ex__": reduce, "__module__": __name__, "__doc__": theirs.__doc__}
    metaclass: Any = type(theirs)
    bases: tuple[type, ...] = theirs, ours
    if issubclass(ours, Foreign):  # it is their forward that ours replaces
        bases = ours, theirs, *ours.LAYERS
    derived = metaclass(theirs.__name__, bases, members)
    STOCK_CLASSES[derived] = theirs
    return derived


@loaded_first
def _blank(theirs: type, ours: type) -> Any:
    """Pickles refer to this function by name."""
    return object.__new__(_derived(theirs, ours))
