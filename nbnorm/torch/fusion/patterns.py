"""Finds a norm, then perhaps an add, then an activation in a graph, and runs them as one."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from .._private import BUFFER_TABLE, CALL_METHODS, CHILDREN, GLOBAL_HOOKS, BatchNormBase
from ..copies import Bound
from ..dispatch import torch_is_watching
from ..foreign import Activating, Foreign, Frozen, NormAct, TimmGroupNorm, is_known
from ..guards import Guards
from ..modules import STOCK_CLASSES
from ..spellings import IDENTITY, Activation
from ..stand_in import StandIn
from ..stock import stays_stock
from .epilogues import Epilogues, require_no_hooks, require_no_overrides

_MAKE_NEW_TENSORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_ADD_METHODS = ("__add__", "__iadd__", "__radd__")
_OUR_FORWARD, _OUR_CALL = StandIn.forward, StandIn.__call__
_FOREIGN_FORWARDS = NormAct.forward, TimmGroupNorm.forward, Frozen.forward

Step = Callable[[Any], Any]


@dataclass(slots=True, eq=False)
class Chain:
    name: str  # the layer's, in its parent; empty if the layer does its own activation
    layer: nn.Module
    activation: Activation
    # The same unfused: the layer and what leaves its result alone, any add, and the rest.
    before: list[Step]
    add: Callable[[Any, Any], Any] | None  # of the layer's result and the residual
    after: list[Step]

    def run(self, x: Any, residual: Any = None) -> Any:
        # A parent's code may have begun to watch. A layer's own forward has only just looked.
        if (self.add is None or residual is not None) and not (self.name and torch_is_watching()):
            try:
                y = self.layer._on_our_kernels(x, residual, *self.activation)
            except (TypeError, ValueError):  # the layer will meet it again, and report it
                y = None
            if y is not None:
                return y
        for step in self.before:
            x = step(x)
        if self.add is not None:
            x = self.add(x, residual)
        for step in self.after:
            x = step(x)
        return x


class Fuser:
    """What decides a chain goes into `guards`, and what would miss its calls into `observers`."""

    def __init__(self, parent: nn.Module, guards: Guards, late: Guards, observers: Guards) -> None:
        self._parent, self._children = parent, getattr(parent, CHILDREN)
        self._guards, self._observers = guards, observers
        self._epilogues = Epilogues(guards, late, observers)
        for name in GLOBAL_HOOKS:
            observers.require(f"not {{}}.{name}", nn.modules.module)

    def own_chain(self) -> list[Chain]:
        """That of a parent which is itself a layer with an activation, if it has one."""
        layer = self._parent
        kind: Any = self._guards.class_of(layer)
        for child in layer.children():
            self._guards.class_of(child)
        activation = self._epilogues.of_method(layer, "_activate")
        if not (activation and activation.name and self._has_our_forward(kind)):
            return []
        return [Chain("", layer, activation, [partial(kind.forward, layer)], None, [])]

    def fuse(self, graph: fx.Graph) -> list[Chain]:
        """Makes each chain a call to an item of the list returned, the graph's new first input."""
        for node in graph.nodes:
            if (child := self._child(node)) is not None:
                self._guards.class_of(child)
                require_no_hooks(self._observers, child)  # any might change what the trace has read
        chains: list[Chain] = []
        with graph.inserting_before():
            table = graph.placeholder("chains")
        for start in list(graph.nodes):
            if found := self._chain_from(start):
                chain, nodes, inputs = found
                with graph.inserting_before(nodes[-1]):
                    item = graph.call_function(operator.getitem, (table, len(chains)))
                    nodes[-1].replace_all_uses_with(graph.call_method("run", (item, *inputs)))
                for node in reversed(nodes):
                    graph.erase_node(node)
                chains.append(chain)
        return chains

    def check_after_user_code(self, graph: fx.Graph, check: Callable[[], None]) -> None:
        """A child of the user's making may change what the rest of the graph relies on."""
        for node in list(graph.nodes):
            child = self._child(node)
            if child is not None and not all(map(_is_stock_layer, child.modules())):
                with graph.inserting_after(node):
                    graph.call_function(check)

    def _child(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self._children[node.target] if is_call else None

    def _chain_from(self, start: fx.Node) -> tuple[Chain, list[fx.Node], list[Any]] | None:
        """The chain, its nodes and its inputs."""
        layer = self._child(start)
        if type(layer) not in STOCK_CLASSES or isinstance(layer, Activating):
            return None
        if len(start.args) != 1 or start.kwargs:
            return None
        nodes, inputs, activation = [start], [start.args[0]], IDENTITY
        steps: list[Step] = [layer]
        add, added_at = None, None
        while not activation.name and (node := _only_user(nodes[-1])):
            if add is None and (addition := _addition(node, nodes[-1])):
                add, added_at = addition[0], len(steps)
                inputs.append(addition[1])
            elif node.args[:1] == (nodes[-1],) and (
                found := self._epilogues.of_call(node, self._parent)
            ):
                if add and node.prev is not nodes[-1]:  # the residual might change meanwhile
                    return None
                activation = found
                steps.append(self._step(node))
            else:
                return None
            nodes.append(node)
        if (
            not activation.name
            or (add and not (activation.takes_residual and self._adds_are_stock()))
            or not self._is_unpatched(layer)
            or not self._may_delay(nodes)
        ):
            return None
        before, after = (steps[:added_at], steps[added_at:]) if add else (steps, [])
        return Chain(start.target, layer, activation, before, add, after), nodes, inputs

    def _step(self, node: fx.Node) -> Step:
        if node.op == "call_module":
            return self._child(node)
        function, (_, *args), kwargs = node.target, node.args, dict(node.kwargs)
        return lambda x: function(x, *args, **kwargs)

    def _may_delay(self, nodes: list[fx.Node]) -> bool:
        """The layer will run where the activation did: after a ResNet's shortcut, say.

        What it is moved past must be unable to change its input or its state.
        """
        passed = layer = nodes[0]
        source = self._child(layer.args[0])
        while (passed := passed.next) is not nodes[-1]:
            if passed in nodes:
                continue
            private = type(source) in _MAKE_NEW_TENSORS and _only_user(layer.args[0])
            if not (private and self._is_unpatched(source)) or self._child(passed) is None:
                return False
            for module in self._child(passed).modules():
                children = list(getattr(module, CHILDREN).values())
                self._guards.require(f"list({{}}.{CHILDREN}.values()) == {{}}", module, children)
                require_no_hooks(self._observers, module)
                if not self._leaves_alone(module, self._child(layer)):
                    return False
        return True

    def _leaves_alone(self, module: nn.Module, layer: nn.Module) -> bool:
        """It runs only torch's code, on buffers of its own."""
        kind = self._guards.class_of(module)
        if module is layer or not _is_stock_layer(module):
            return False
        self._observers.require("isinstance({}.__dict__.get('forward'), {})", module, Bound | None)
        if isinstance(module, Foreign) and not self._has_our_forward(kind):
            return False
        if isinstance(module, Frozen):
            return True
        if not isinstance(module, BatchNormBase | StandIn):
            stock = stays_stock(self._guards, kind, "forward", *CALL_METHODS)
            if not (stock and getattr(module, BUFFER_TABLE)):
                return stock
        self._observers.require("{}({}, {})", _apart, module, layer)
        return _apart(module, layer)

    def _is_unpatched(self, module: nn.Module) -> bool:
        """Does calling it do what torch wrote for its class?"""
        kind, guards = type(module), self._guards
        require_no_overrides(self._observers, module)
        if kind not in STOCK_CLASSES:
            return stays_stock(guards, kind, "forward", *CALL_METHODS)
        if issubclass(kind, Foreign):
            ours = self._has_our_forward(kind)
        else:
            ours = guards.attribute(kind, "forward") is _OUR_FORWARD
        if not issubclass(kind, StandIn):
            return ours and stays_stock(guards, kind, *CALL_METHODS)
        ours = ours and guards.attribute(kind, "__call__") is _OUR_CALL
        return ours and stays_stock(guards, STOCK_CLASSES[kind], *CALL_METHODS)

    def _has_our_forward(self, kind: type[Foreign]) -> bool:
        self._observers.require("{}({})", is_known, kind)
        return self._guards.attribute(kind, "forward") in _FOREIGN_FORWARDS

    def _adds_are_stock(self) -> bool:
        guards = self._guards
        return stays_stock(guards, torch, "add") and stays_stock(
            guards, torch.Tensor, *_ADD_METHODS
        )


def _is_stock_layer(module: nn.Module) -> bool:
    return type(module) in STOCK_CLASSES or type(module).__module__.startswith("torch.nn.modules.")


def _apart(first: nn.Module, second: nn.Module) -> bool:
    theirs = {id(buffer) for buffer in getattr(second, BUFFER_TABLE).values() if buffer is not None}
    return theirs.isdisjoint(map(id, getattr(first, BUFFER_TABLE).values()))


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _addition(node: fx.Node, value: fx.Node) -> tuple[Callable[[Any, Any], Any], Any] | None:
    """If the node adds something else to `value`: a function that does the same, and that thing."""
    if node.target not in (operator.add, operator.iadd, torch.add) or node.kwargs:
        return None
    if len(node.args) != 2 or not all(isinstance(operand, fx.Node) for operand in node.args):
        return None
    (left, right), add = node.args, node.target
    if left is value:
        return None if right is value else (add, right)
    # `residual += value` changes the residual, which may go by other names.
    return None if add is operator.iadd else (lambda y, residual: add(residual, y), left)
