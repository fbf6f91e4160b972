"""Whether a call does no more than one of our activations, however many modules wrap that."""

import torch
from torch import fx, nn

from .._private import CALL_METHODS, CHILDREN
from ..patterns import IDENTITY, ActivationCall, activation_call
from .bytecode import Untraceable
from .guards import Guards, TraceGuards
from .tracing import trace


def activation_of_node(
    node: fx.Node, parent: nn.Module, guards: TraceGuards
) -> ActivationCall | None:
    """What a node in the parent's graph does to its first argument.

    It never counts as in place, since a chain that runs unfused keeps only the last step's result.
    """
    if node.op == "call_module":
        child = getattr(parent, CHILDREN)[node.target]
        return _of_child(child, guards) if len(node.args) == 1 and not node.kwargs else None
    call = activation_call(node.target, node.args, node.kwargs)
    if node.op != "call_function" or not call:
        return None
    name = call.function.removesuffix("_")
    underneath = [each for each in (name, f"{name}_") if each in vars(torch)]
    stock = guards.traced.stays_stock(nn.functional, call.function)
    stock = stock and guards.traced.stays_stock(torch, *underneath)
    return call._replace(in_place=False) if stock else None


def activation_of_method(
    module: nn.Module, method: str, guards: TraceGuards
) -> ActivationCall | None:
    """What it does to its one argument."""
    # A module that turns out to do more is called as it is, so it may change.
    own = TraceGuards(guards.traced, Guards(guards.late.root), Guards(guards.late.root))
    try:
        graph = trace(module, own, method, after_a_call=True)
    except Untraceable:
        return None
    value, *calls, output = graph.nodes
    found = IDENTITY
    for node in calls:
        step = activation_of_node(node, module, own) if node.args[:1] == (value,) else None
        if step is None or (step.name and found.name):
            return None
        value, found = node, step if step.name else found
    if output.args[0] is not value:
        return None
    guards.late.extend(own.late)
    guards.observers.extend(own.observers)
    return found


def _of_child(module: nn.Module, guards: TraceGuards) -> ActivationCall | None:
    if next(module.parameters(), None) is not None:  # each call would test its guards in vain
        return None
    if (found := activation_of_method(module, "forward", guards)) is None:
        return None
    guards.observers.no_hooks(module)
    guards.observers.no_overrides(module)
    return found if guards.traced.stays_stock(type(module), *CALL_METHODS) else None
