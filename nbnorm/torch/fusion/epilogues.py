"""Whether a call does no more than one of our activations, however many modules wrap that."""

import torch
from torch import fx, nn

from .._private import CALL_METHODS, CALL_OVERRIDES, CHILDREN, HOOKS
from ..guards import Guards
from ..spellings import IDENTITY, Activation, spelling_of
from ..stock import stays_stock
from .bytecode import Untraceable
from .tracing import trace


class Epilogues:
    """The guards are a plan's: see `trace` and `Fuser`."""

    def __init__(self, guards: Guards, late: Guards, observers: Guards) -> None:
        self._guards, self._late, self._observers = guards, late, observers

    def of_call(self, node: fx.Node, parent: nn.Module) -> Activation | None:
        """What a node in the parent's graph does to its first argument."""
        if node.op == "call_module":
            if len(node.args) != 1 or node.kwargs:
                return None
            return self._of_child(getattr(parent, CHILDREN)[node.target])
        spelling = node.op == "call_function" and spelling_of(node.target, node.args, node.kwargs)
        if not spelling:
            return None
        name = spelling.function.removesuffix("_")
        underneath = [each for each in (name, f"{name}_") if each in vars(torch)]
        stock = stays_stock(self._guards, nn.functional, spelling.function)
        return (
            spelling.activation if stock and stays_stock(self._guards, torch, *underneath) else None
        )

    def of_method(self, module: nn.Module, method: str) -> Activation | None:
        """What it does to its one argument."""
        own = Epilogues(self._guards, Guards(), Guards())  # one that is not fused may change
        try:
            graph = trace(module, own._guards, own._late, method, after_a_call=True)
        except Untraceable:
            return None
        value, *calls, output = graph.nodes
        found = IDENTITY
        for node in calls:
            step = own.of_call(node, module) if node.args[:1] == (value,) else None
            if step is None or (step.name and found.name):
                return None
            value, found = node, step if step.name else found
        if output.args[0] is not value:
            return None
        self._late.extend(own._late)
        self._observers.extend(own._observers)
        return found

    def _of_child(self, module: nn.Module) -> Activation | None:
        if next(module.parameters(), None) is not None:  # each call would test its guards in vain
            return None
        if (found := self.of_method(module, "forward")) is None:
            return None
        require_no_hooks(self._observers, module)
        require_no_overrides(self._observers, module)
        return found if stays_stock(self._guards, type(module), *CALL_METHODS) else None


def require_no_hooks(observers: Guards, module: nn.Module) -> None:
    _require_each(observers, module, "not state[{!r}]", HOOKS)


def require_no_overrides(observers: Guards, module: nn.Module) -> None:
    _require_each(observers, module, "state.get({!r}) is None", CALL_OVERRIDES)


def _require_each(guards: Guards, module: nn.Module, test: str, names: tuple[str, ...]) -> None:
    """A module's attributes are quicker to read from its `__dict__`."""
    guards.require(" and ".join(["(state := {}.__dict__)", *map(test.format, names)]), module)
