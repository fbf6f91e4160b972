"""Keeps a module's copies from running the original.

A fused forward lies in its module's `__dict__` and refers to that module. `copy.copy` and
`DataParallel` copy the `__dict__` as it is, but look their methods up on the instance.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from ._private import REPLICATE

PLAN = "_nbnorm_plan"  # a module may run fused only while it has this attribute
_ATTRIBUTES = (PLAN, "__reduce_ex__", REPLICATE, "__prepare_scriptable__")


class Bound:
    """Like a bound method, but pickle does not swap it for the class's."""

    def __init__(self, module: nn.Module) -> None:
        self.__self__ = module
        methods = (partial(each, module) for each in (_reduce, _replicate, _prepare_scriptable))
        vars(module).update(zip(_ATTRIBUTES, (None, *methods), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__,)


def release(module: nn.Module) -> None:
    """Take from the module all that `Bound` gave it."""
    state = vars(module)
    if PLAN in state:
        for name in _ATTRIBUTES:
            state.pop(name, None)
    for name, value in list(state.items()):
        if name == "forward" and _is_own(value, module):
            del state[name]
        elif isinstance(value, Bound):  # a wrapper has put it aside
            state[name] = type(value.__self__).forward.__get__(value.__self__)


def _prepare_scriptable(module: nn.Module) -> nn.Module:
    release(module)
    return getattr(module, "__prepare_scriptable__", lambda: module)()


def _is_own(forward: Any, module: nn.Module) -> bool:
    return isinstance(forward, Bound) and forward.__self__ is module


def _stripped(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    dropped = (*_ATTRIBUTES, "forward") if _is_own(state.get("forward"), module) else _ATTRIBUTES
    return {name: value for name, value in state.items() if name not in dropped}


def _reduce(module: nn.Module, protocol: int) -> Any:
    kind: Any = type(module)
    recipe = kind.__reduce_ex__(module, protocol)
    if isinstance(recipe, str) or len(recipe) < 3 or not isinstance(recipe[2], dict):
        unfused = object.__new__(kind)  # we cannot strip a state of the class's own making
        vars(unfused).update(_stripped(vars(module), module))
        return kind.__reduce_ex__(unfused, protocol)
    make, arguments, state, *rest = recipe
    kind = type(state["forward"]) if _is_own(state.get("forward"), module) else None
    return _rebuild, (make, arguments, kind), _stripped(state, module), *rest


def _rebuild(make: Callable[..., Any], arguments: tuple[Any, ...], kind: type | None) -> Any:
    """Pickles refer to this function by name."""
    module = make(*arguments)
    if kind is None:  # its forward is a wrapper, which may come to ours by `__func__`
        Bound(module)
    else:
        vars(module)["forward"] = kind(module)
    return module


def _replicate(module: nn.Module) -> nn.Module:
    """A replica lives for one call, which would not repay a trace. So it runs unfused."""
    replica = getattr(type(module), REPLICATE)(module)
    replica.__dict__ = _stripped(vars(replica), module)
    return replica
