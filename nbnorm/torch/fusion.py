"""The forward of a module whose batch norms are fused with what follows them."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from .chains import Chain, fuse_chains
from .dispatch import in_memory, torch_is_watching
from .source import function_of
from .tracing import Untraceable, trace


class Plan:
    """A module's fused forward, for the children and scalar attributes that it has now."""

    def __init__(self, module: nn.Module) -> None:
        self._children = list(module._modules.items())
        self._scalars: dict[str, Any] = {}
        self.chains: list[Chain] = []
        self.obstacle: str | None = None
        try:
            graph = trace(module, self._scalars)
        except Untraceable as error:
            self.obstacle = str(error)
            return
        self.chains = fuse_chains(graph, module)
        if self.chains:
            self.forward = function_of(graph, module)

    def holds_for(self, module: nn.Module) -> bool:
        for name, then in self._scalars.items():
            now = getattr(module, name, ...)
            if now is not then and (type(now) is not type(then) or now != then):
                return False
        return list(module._modules.items()) == self._children


class FusedForward:
    """Set as a module's `forward`, so that the module keeps its class."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._plan: Plan | None = None

    def plan(self) -> Plan:
        if self._plan is None or not self._plan.holds_for(self._module):
            self._plan = Plan(self._module)
        return self._plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not torch_is_watching() and len(args) == 1 and not kwargs and in_memory(args[0]):
            plan = self.plan()
            if plan.chains:
                return plan.forward(plan.chains, args[0])
        return type(module).forward(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:  # torch.export names its inputs by it
        return inspect.signature(type(self._module).forward.__get__(self._module))

    @property
    def __code__(self) -> Any:  # and reports errors by this
        return type(self._module).forward.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._module,)  # a copy traces again when it is first called
