"""Gives a module a forward of ours that no copy inherits, and that does not keep the module alive.

The module keeps its class, so the forward lies in its `__dict__`, where it cannot tell who is
calling it. `copy.copy`, `DataParallel` and meta-learning libraries all copy a `__dict__` by
iterating over it, so the module gets one whose iteration skips our entries.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

Maker = TypeVar("Maker", bound=Callable[..., Any])


def loaded_first(maker: Maker) -> Maker:
    """Pickles will look for it in `_nbnorm_cuda`, which says why."""
    maker.__module__ = "_nbnorm_cuda"
    return maker


class Attributes(dict[str, Any]):
    """The `__dict__` of a module that may run fused."""

    bound: "Bound | None" = None
    fusion: Any = None  # the latest trace, if there has been one

    def __iter__(self) -> Iterator[str]:
        entries, bound = dict.items(self), self.bound
        return (name for name, value in entries if not (bound and bound.is_entry(name, value)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    keys, items, values = Mapping.keys, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __del__(self) -> None:
        """The module is gone. If anyone still holds its forward, that inherits its attributes."""
        if bound := self.bound:
            for name in dict.keys(self) - set(self):
                del self[name]
            self.bound, bound.inherited = None, self


class Bound:
    """Like a bound method. `Bound(module)` installs it as the module's forward, once."""

    # `copy` and torch seek these on the instance. As a global it would be gone when Python exits.
    _METHODS = "__reduce_ex__", "__prepare_scriptable__"

    _module: Callable[[], Any]
    _class: Any
    _attributes: Callable[[], Any]
    inherited: Attributes | None = None

    def __new__(cls, module: nn.Module) -> Any:
        if type(state := vars(module)) is not Attributes:
            state = module.__dict__ = Attributes(state)
            bound = state.bound = super().__new__(cls)
            bound._module, bound._class = weakref.ref(module), type(module)
            bound._attributes = weakref.ref(state)
            state.update(__reduce_ex__=bound._reduce, __prepare_scriptable__=bound._unfuse)
            state.setdefault("forward", bound)
        return state.bound

    @property
    def __self__(self) -> Any:
        if (module := self._module()) is None:
            module = object.__new__(self._class)
            module.__dict__ = self.inherited or self._attributes()
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__,)

    def is_entry(self, name: str, value: Any) -> bool:
        return (name == "forward" and value is self) or name in self._METHODS

    def _reduce(self, protocol: int) -> Any:
        """A copy that is made by `copy` or by pickle is fused too."""
        kind: Any = type(module := self.__self__)
        if isinstance(recipe := kind.__reduce_ex__(module, protocol), str):
            return recipe
        make, arguments, *rest = recipe
        return _rebuild, (make, arguments, type(self)), *rest

    def _unfuse(self) -> nn.Module:
        release(module := self.__self__)
        return getattr(module, "__prepare_scriptable__", lambda: module)()


def release(module: nn.Module) -> None:
    """Take from the module all that `Bound` gave it."""
    if type(state := vars(module)) is Attributes:
        method = type(module).forward.__get__(module)  # for a wrapper that has put ours aside
        module.__dict__ = {name: method if v is state.bound else v for name, v in state.items()}


@loaded_first
def _rebuild(make: Callable[..., Any], arguments: tuple[Any, ...], forward: type | None) -> Any:
    """Pickles refer to this function by name. Version 0.2's give None for a wrapped forward."""
    module = make(*arguments)
    if forward is not None:
        forward(module)
    return module


@loaded_first
def blank_layer(kind: type) -> Any:
    return object.__new__(kind)
