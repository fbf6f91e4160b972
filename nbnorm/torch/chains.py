"""Finds batch norm, then perhaps an add, then an activation in a graph, and runs them as one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules import module as all_modules

from ..kernels.activations import activations
from .modules import STOCK_CLASSES

_ACTIVATIONS = {  # torch's spellings of ours; of their options, only a module's slope is read
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Mish: "mish",
    torch.relu: "relu",
    nn.functional.relu: "relu",
    nn.functional.silu: "silu",
    nn.functional.mish: "mish",
}
_AFTER_AN_ADD = [name for name, each in activations(0.0).items() if each.takes_residual]
_MAKE_NEW_TENSORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


@dataclass(slots=True, eq=False)
class Chain:
    name: str  # the layer's, in its parent
    modules: list[nn.Module]  # the layer, any `Identity`s, and the activation if it is a module
    add: Callable[[Any, Any], Any] | None  # of the layer's result and the residual
    activate: Any
    activation: str

    def run(self, x: Any, residual: Any = None) -> Any:
        layer = self.modules[0]
        fits = self.add is None or residual is not None
        if fits and type(layer) in STOCK_CLASSES and not _observed(self.modules):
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


def _observed(modules: list[nn.Module]) -> bool:
    """Would anything miss the calls to these modules?"""
    for module in modules:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or "forward" in module.__dict__
        ):
            return True
    return bool(
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def fuse_chains(graph: fx.Graph, parent: nn.Module) -> list[Chain]:
    """Makes each chain a call to an item of the list returned, the graph's new first input."""
    chains: list[Chain] = []
    with graph.inserting_before():
        table = graph.placeholder("chains")
    for start in list(graph.nodes):
        if found := _chain_from(start, parent):
            chain, nodes, inputs = found
            with graph.inserting_before(nodes[-1]):
                item = graph.call_function(operator.getitem, (table, len(chains)))
                nodes[-1].replace_all_uses_with(graph.call_method("run", (item, *inputs)))
            for node in reversed(nodes):
                graph.erase_node(node)
            chains.append(chain)
    return chains


def _chain_from(start: fx.Node, parent: nn.Module) -> tuple[Chain, list[fx.Node], list[Any]] | None:
    """The chain, its nodes and its inputs."""

    def child(node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return parent._modules[node.target] if is_call else None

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

    if node.op == "call_module" and not node.kwargs:
        activate, activation = child(node), _ACTIVATIONS.get(type(child(node)))
    elif node.op == "call_function" and _at_most_inplace(node.kwargs):
        activate, activation = partial(node.target, **node.kwargs), _ACTIVATIONS.get(node.target)
    else:
        return None
    if activation is None or (add and activation not in _AFTER_AN_ADD):
        return None

    # The layer will run where the activation did: after a ResNet's shortcut, say. What it is
    # moved past must be unable to change its input or its state.
    passed = start.next
    while passed is not node:
        if passed not in nodes:
            private = type(child(inputs[0])) in _MAKE_NEW_TENSORS and _only_user(inputs[0])
            if not private or child(passed) is None or child(start) in child(passed).modules():
                return None
        passed = passed.next
    modules = [child(member) for member in nodes if member.op == "call_module"]
    return Chain(start.target, modules, add, activate, activation), nodes, inputs


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _at_most_inplace(kwargs: dict[str, Any]) -> bool:
    return all(name == "inplace" and type(value) is bool for name, value in kwargs.items())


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
