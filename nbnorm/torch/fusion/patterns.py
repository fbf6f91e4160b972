"""Finds batch norm, then perhaps an add, then an activation in a graph, and runs them as one."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from ...kernels.formulas.activations import activations
from .._private import (
    BUFFER_TABLE,
    CALL_METHODS,
    CALL_OVERRIDES,
    CHILDREN,
    GLOBAL_HOOKS,
    HOOKS,
    BatchNormBase,
)
from ..copies import Bound
from ..dispatch import torch_is_watching
from ..guards import Guards
from ..modules import STOCK_CLASSES, OnOurKernels
from ..stock import stays_stock

_ACTIVATIONS = {  # torch's spellings of ours; of their options, only a module's slope is read
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Mish: "mish",
    nn.ReLU6: "relu6",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
    torch.relu: "relu",
    nn.functional.relu: "relu",
    nn.functional.silu: "silu",
    nn.functional.mish: "mish",
}
_AFTER_AN_ADD = [name for name, each in activations(0.0).items() if each.takes_residual]
_MAKE_NEW_TENSORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_ADD_METHODS = ("__add__", "__iadd__", "__radd__")
_OUR_METHODS = {name: vars(OnOurKernels)[name] for name in ("forward", "__call__")}


@dataclass(slots=True, eq=False)
class Chain:
    name: str  # the layer's, in its parent
    modules: list[nn.Module]  # the layer, any `Identity`s, and the activation if it is a module
    add: Callable[[Any, Any], Any] | None  # of the layer's result and the residual
    activate: Any
    activation: str

    def run(self, x: Any, residual: Any = None) -> Any:
        layer = self.modules[0]
        if (self.add is None or residual is not None) and not torch_is_watching():
            slope = self.activate.negative_slope if self.activation == "leaky_relu" else 0.0
            try:
                y = layer._on_our_kernels(x, residual, self.activation, slope)
            except (TypeError, ValueError):  # the layer will meet it again, and report it
                y = None
            if y is not None:
                return y
        for module in self.modules:
            if module is not self.activate:
                x = module(x)
        return self.activate(x if self.add is None else self.add(x, residual))


class Fuser:
    """What decides a chain goes into `guards`, and what would miss its calls into `observers`."""

    def __init__(
        self, graph: fx.Graph, parent: nn.Module, guards: Guards, observers: Guards
    ) -> None:
        self._graph, self._children = graph, getattr(parent, CHILDREN)
        self._guards, self._observers = guards, observers

    def fuse(self) -> list[Chain]:
        """Makes each chain a call to an item of the list returned, the graph's new first input."""
        graph = self._graph
        for name in GLOBAL_HOOKS:
            self._observers.require(f"not {{}}.{name}", nn.modules.module)
        for node in graph.nodes:
            if (child := self._child(node)) is not None:
                self._guards.class_of(child)
                self._require_no_hooks(child)  # any child's might change what the trace has read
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

    def check_after_user_code(self, check: Callable[[], None]) -> None:
        """A child of the user's making may change what the rest of the graph relies on."""
        for node in list(self._graph.nodes):
            child = self._child(node)
            if child is not None and not all(map(_is_stock_layer, child.modules())):
                with self._graph.inserting_after(node):
                    self._graph.call_function(check)

    def _child(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self._children[node.target] if is_call else None

    def _chain_from(self, start: fx.Node) -> tuple[Chain, list[fx.Node], list[Any]] | None:
        """The chain, its nodes and its inputs."""
        child = self._child
        if type(child(start)) not in STOCK_CLASSES or len(start.args) != 1 or start.kwargs:
            return None
        nodes, inputs, add = [start], [start.args[0]], None
        node = _only_user(start)
        while node and type(child(node)) is nn.Identity and node.args == (nodes[-1],):
            nodes.append(node)
            node = _only_user(node)
        if node and (addition := _addition(node, nodes[-1])):
            add, residual = addition
            inputs.append(residual)
            nodes.append(node)
            node = _only_user(node)
        if node is None or node.args != (nodes[-1],) or node.prev is not nodes[-1]:
            return None
        nodes.append(node)

        if node.op == "call_module":
            activate, spelling = child(node), type(child(node))
        elif node.op == "call_function" and _at_most_inplace(node):
            activate, spelling = partial(node.target, **node.kwargs), node.target
        else:
            return None
        activation = next((name for key, name in _ACTIVATIONS.items() if key is spelling), None)
        if activation is None or (add and activation not in _AFTER_AN_ADD):
            return None
        calls = [member for member in nodes if member.op == "call_module"]
        modules = list(map(child, calls))
        if (
            any(call.kwargs for call in calls)
            or not all(map(self._is_unpatched, modules))
            or not self._functions_are_stock(activation, add is not None)
            or not self._may_delay(nodes)
        ):
            return None
        return Chain(start.target, modules, add, activate, activation), nodes, inputs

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
                self._require_no_hooks(module)
                if not self._leaves_alone(module, self._child(layer)):
                    return False
        return True

    def _leaves_alone(self, module: nn.Module, layer: nn.Module) -> bool:
        """It runs only torch's code, on buffers of its own."""
        kind = self._guards.class_of(module)
        if module is layer or not _is_stock_layer(module):
            return False
        self._observers.require("isinstance({}.__dict__.get('forward'), {})", module, Bound | None)
        if not isinstance(module, BatchNormBase):
            return stays_stock(self._guards, kind, "forward", *CALL_METHODS)
        self._observers.require("{}({}, {})", _apart, module, layer)
        return _apart(module, layer)

    def _is_unpatched(self, module: nn.Module) -> bool:
        """Does calling it do what torch wrote for its class?"""
        kind, guards = type(module), self._guards
        for name in CALL_OVERRIDES:
            self._observers.require("{}.__dict__.get({}) is None", module, name)
        if kind not in STOCK_CLASSES:
            return stays_stock(guards, kind, "forward", *CALL_METHODS)
        ours = all(guards.attribute(kind, name) is own for name, own in _OUR_METHODS.items())
        return ours and stays_stock(guards, STOCK_CLASSES[kind], *CALL_METHODS)

    def _functions_are_stock(self, activation: str, adds: bool) -> bool:
        guards = self._guards
        in_torch = [name for name in (activation, f"{activation}_") if name in vars(torch)]
        return (
            guards.attribute(nn.modules.activation, "F") is nn.functional
            and stays_stock(guards, nn.functional, activation)
            and stays_stock(guards, torch, *in_torch)
            and (not adds or stays_stock(guards, torch, "add"))
            and (not adds or stays_stock(guards, torch.Tensor, *_ADD_METHODS))
        )

    def _require_no_hooks(self, module: nn.Module) -> None:
        for name in HOOKS:
            self._observers.require(f"not {{}}.{name}", module)


def _is_stock_layer(module: nn.Module) -> bool:
    return type(module) in STOCK_CLASSES or type(module).__module__.startswith("torch.nn.modules.")


def _apart(first: nn.Module, second: nn.Module) -> bool:
    theirs = {id(buffer) for buffer in getattr(second, BUFFER_TABLE).values() if buffer is not None}
    return theirs.isdisjoint(map(id, getattr(first, BUFFER_TABLE).values()))


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _at_most_inplace(node: fx.Node) -> bool:
    if node.target is torch.relu:  # it has no such option
        return not node.kwargs
    return all(name == "inplace" and type(value) is bool for name, value in node.kwargs.items())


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
