"""Finds batch norm, then perhaps an add, then perhaps an activation, and makes them one operator.

The operator stays where the batch norm was, so nothing that the layer reads or writes is moved.
"""

import operator
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, fx

from .._private import DUAL_LEVEL_NODE, is_checkpoint_node
from ..fused_operator import FUSED
from ..spellings import spelling_of
from .calls import (
    Call,
    LeftToInductor,
    Reads,
    are_alike,
    are_laid_out_alike,
    call_of,
    counter_before,
    example,
    is_batch_norm,
)

_ADDS = {operator.add: False, torch.add: False, "add": False, operator.iadd: True, "add_": True}
_MAKE_NEW_TENSORS = (torch.conv1d, torch.conv2d, torch.conv3d, torch.nn.functional.linear)


def rewrite(module: fx.GraphModule, read: Reads | None = None) -> Counter[str]:
    """Changes the module in place, and counts what became of its batch norms."""
    outcomes: Counter[str] = Counter()
    if any(
        getattr(node.target, "__name__", None) == DUAL_LEVEL_NODE for node in module.graph.nodes
    ):
        return outcomes  # the operator has no forward-mode derivative
    read = read or Reads()
    for node in module.graph.nodes:
        if is_checkpoint_node(node):  # other subgraphs, such as a `cond`'s, may not mutate
            outcomes += rewrite(getattr(module, node.args[0].target), read)
        elif is_batch_norm(node):
            outcomes[_replace(node, read)] += 1
        read.note(node)
    module.recompile()
    return outcomes


def _replace(node: fx.Node, read: Reads) -> str:
    try:
        call = _fuse(node, call_of(node, read), read)
    except LeftToInductor as which:
        return f"left to Inductor: those {which}"
    fused = "+".join(filter(None, (call.residual and "add", call.activation)))
    return f"on nbnorm's kernels, fused with {fused or 'nothing'}"


def _fuse(node: fx.Node, call: Call, read: Reads) -> Call:
    if counting := counter_before(node, call, read):
        call = call._replace(counter=counting.args[0])
        node.graph.erase_node(counting)
    _set(node, call)
    while call.activation is None and node.users:
        reader = min(node.users)
        if not (are_alike(example(reader), example(node)) and _in_the_same_mode(node, reader)):
            break
        extended = _with_activation(call, node, reader) or _with_add(call, node, reader)
        if extended is None:
            break
        reader.replace_all_uses_with(node)
        node.graph.erase_node(reader)
        _set(node, call := extended)
    return call


def _set(node: fx.Node, call: Call) -> None:
    node.target, node.args, node.kwargs = FUSED, tuple(call), {}


def _with_activation(call: Call, node: fx.Node, reader: fx.Node) -> Call | None:
    """After one that works in place, later readers of the node see its result too."""
    spelling = spelling_of(reader.target, reader.args, reader.kwargs)
    if spelling is None or reader.args[0] is not node:
        return None
    activation = spelling.activation
    if len(node.users) > 1 and not spelling.in_place:
        return None
    # The backward after an add takes the sign of the activation's input from its output.
    if call.residual and not (activation.takes_residual and activation.slope >= 0):
        return None
    return call._replace(activation=activation.name, negative_slope=activation.slope)


def _with_add(call: Call, node: fx.Node, reader: fx.Node) -> Call | None:
    """Of two batch norms that meet in an add, the later takes it."""
    if reader.target not in _ADDS or reader.kwargs or len(reader.args) != 2:
        return None
    if call.residual or reader.args.count(node) != 1:
        return None
    left, right = reader.args
    other, in_place = right if left is node else left, _ADDS[reader.target]
    if not are_alike(example(other), example(node)) or other > node:
        return None
    meanwhile = Reads()
    for each in _between(node, reader):
        meanwhile.note(each)
    if meanwhile.has(other):  # and may have changed it
        return None
    if len(node.users) > 1 and not (in_place and left is node):
        return None
    if in_place and left is other:  # it will no longer be changed, so nothing may see that
        fresh = is_batch_norm(other) or other.target in _MAKE_NEW_TENSORS
        if not fresh or len(other.users) > 1:
            return None
    if not are_laid_out_alike(example(reader), example(node)):
        return None
    return call._replace(residual=other)


def _in_the_same_mode(first: fx.Node, last: fx.Node) -> bool:
    """The nodes that switch gradients, autocast or streams are among those with no value."""
    values = map(example, _between(first, last))
    return all(isinstance(value, Tensor | torch.SymInt | torch.SymFloat) for value in values)


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first
