"""Finds a norm, then perhaps an add, then perhaps an activation, and makes them one operator.

The operator stays where the norm was, so nothing that the layer reads or writes is moved.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, fx

from .._private import DUAL_LEVEL_NODE, is_checkpoint_node, was_written
from ..fused_operator import AS_OURS, FUSED
from ..spellings import spelling_of
from .calls import Call, LeftToInductor, Reads, call_of, counter_before, is_norm
from .examples import EXAMPLE, are_alike, are_laid_out_alike, example
from .readers import ADDS, LINEAR_MAPS, Difference, goes_unnoticed


def rewrite(module: fx.GraphModule, read: Reads | None = None) -> Counter[str]:
    """Changes the module in place, and counts what became of its norms."""
    outcomes: Counter[str] = Counter()
    if any(
        getattr(node.target, "__name__", None) == DUAL_LEVEL_NODE for node in module.graph.nodes
    ):
        return outcomes  # the operator has no forward-mode derivative
    read = read or Reads()
    for node in module.graph.nodes:
        if is_checkpoint_node(node):  # other subgraphs, such as a `cond`'s, may not mutate
            outcomes += rewrite(getattr(module, node.args[0].target), read)
        elif is_norm(node):
            outcomes[_replace(node, read)] += 1
        read.note(node)
    module.recompile()
    return outcomes


def _replace(node: fx.Node, read: Reads) -> str:
    try:
        call = _fuse(node, _standing_in(node, call_of(node, read)), read)
    except LeftToInductor as which:
        return f"left to Inductor: those {which}"
    fused = "+".join(filter(None, (call.residual and "add", call.activation)))
    return f"on nbnorm's kernels, fused with {fused or 'nothing'}"


def _standing_in(node: fx.Node, call: Call) -> Call:
    """The call, once it is sure that its result will do for the node's."""
    if node.target is FUSED:
        return call
    if [(each.target, each.args) for each in node.users] == [(AS_OURS, (node, call.x))]:
        return _converted(node, call)
    torchs, ours = example(node), torch.empty_like(example(call.x))
    rounded_to = None if ours.dtype is torchs.dtype else ours.dtype
    difference = Difference(rounded_to, layout=not are_laid_out_alike(torchs, ours))
    if rounded_to is None and not difference.layout:
        return call
    if call.groups is None:
        raise LeftToInductor("whose result torch lays out unlike their input")
    if torchs.requires_grad and was_written(example(call.x)):  # torch's backward has a copy
        raise LeftToInductor("whose input is changed in place")
    last = node  # an activation that will be fused comes before the rounding
    if len(node.users) == 1 and (reader := _next(node)) and _with_activation(call, node, reader):
        last = reader
    if not goes_unnoticed(last, difference):
        raise LeftToInductor("whose dtype or layout the program might notice; convert them")
    return call


def _converted(node: fx.Node, call: Call) -> Call:
    """Our layer has asked for our dtype and layout, which the operator gives by itself."""
    (asking,), x = node.users, example(call.x)
    node.meta[EXAMPLE] = example(asking)
    asking.replace_all_uses_with(node)
    node.graph.erase_node(asking)
    if are_laid_out_alike(example(node), torch.empty_like(x)):
        return call
    with node.graph.inserting_before(node):
        copy = node.graph.call_method("contiguous", (call.x,))
    copy.meta[EXAMPLE] = x.contiguous()
    return call._replace(x=copy)


def _fuse(node: fx.Node, call: Call, read: Reads) -> Call:
    if counting := counter_before(node, call, read):
        call = call._replace(counter=counting.args[0])
        node.graph.erase_node(counting)
    _set(node, call)
    while call.activation is None and (reader := _next(node)):
        extended = _with_activation(call, node, reader) or _with_add(call, node, reader)
        if extended is None:
            break
        reader.replace_all_uses_with(node)
        node.graph.erase_node(reader)
        _set(node, call := extended)
    return call


def _next(node: fx.Node) -> fx.Node | None:
    """Its first reader, if that could be part of the operator."""
    reader = min(node.users, default=None)
    fits = reader and are_alike(example(reader), example(node)) and _in_the_same_mode(node, reader)
    return reader if fits else None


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
    """Of two norms that meet in an add, the later takes it."""
    if reader.target not in ADDS or reader.kwargs or len(reader.args) != 2:
        return None
    if call.residual or reader.args.count(node) != 1:
        return None
    left, right = reader.args
    other, in_place = right if left is node else left, ADDS[reader.target]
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
        fresh = is_norm(other) or other.target in LINEAR_MAPS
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
