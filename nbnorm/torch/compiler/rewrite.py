"""Replaces each norm in Dynamo's graph, with its add and activation, by one of our operators.

The operator stays where the norm was, so it reads what the norm read.
"""

import logging
import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import fx

from ...spec import NormSpec, Operands
from .._private import DUAL_LEVEL_NODE, is_checkpoint_node, was_written
from ..ops.library import AS_OURS, NORM, fake_forward
from ..ops.schema import pack, unpack
from ..patterns import ADDS, Match, activation_call, fusion_name, match
from . import seams, writes
from .calls import LeftToInductor, is_torchs_norm, parse
from .convolutions import FUSED, fuse_convolution
from .examples import (
    SUBCLASS,
    add_node,
    are_alike,
    are_laid_out_alike,
    between,
    example,
    is_subclass_input,
    storages,
    switches_mode,
)
from .readers import LINEAR_MAPS, Difference, goes_unnoticed

REWRITTEN = "nbnorm_rewritten"  # on a graph module, since those of DDP's buckets share a `meta`

_CONVERT = 'first call nbnorm.torch.convert(model, norms="all")'
_LOG = logging.getLogger("nbnorm.torch")


class Verdict(NamedTuple):
    """What became of a norm."""

    node: fx.Node
    ours: bool
    detail: str  # what it is fused with, or which layers are left to Inductor
    cure: str = ""
    kept: bool = False  # it came as our operator
    apart: str = ""  # why the depthwise convolution that follows it is not fused, if there is one

    def __str__(self) -> str:
        if self.ours:
            but = f", but not with the depthwise convolution: {self.apart}" * bool(self.apart)
            return f"on nbnorm's kernels, fused with {self.detail or 'nothing'}{but}"
        return f"left to Inductor: those {self.detail}"


def rewrite_once(module: Any) -> None:
    """Our back end and a patched Inductor may both ask, and Inductor calls itself."""
    if isinstance(module, fx.GraphModule) and REWRITTEN not in vars(module):
        vars(module)[REWRITTEN] = True
        seams.share_layouts()
        for outcome, count in Counter(map(str, rewrite(module))).items():
            _LOG.info("norms in a compiled graph: %d %s", count, outcome)


def rewrite(module: fx.GraphModule, in_checkpoint: bool = False) -> list[Verdict]:
    """Changes the module in place."""
    graph, written, verdicts = module.graph, [], list[Verdict]()
    if any(getattr(node.target, "__name__", None) == DUAL_LEVEL_NODE for node in graph.nodes):
        return verdicts  # the operator has no forward-mode derivative
    for node in list(graph.nodes):
        if is_checkpoint_node(node):  # other subgraphs, such as a `cond`'s, may not mutate
            verdicts += rewrite(_body_of(node, module), in_checkpoint=True)
        elif node.target is NORM and not _is_fused(node):  # the layer has put it there itself
            for y in _ys_of(node):
                verdicts.append(_fuse(node, _match(y))._replace(node=node, kept=True))
        elif is_torchs_norm(node):
            try:
                spec, operands = _if_unnoticed(node, *parse(node))
            except LeftToInductor as left:
                verdicts.append(Verdict(node, False, left.which, left.cure))
                continue
            found = _match(node)
            written += _replace(node, spec, operands)
            verdicts.append(_fuse(node.args[0], found))
    for call in (calls := graph.find_nodes(op="call_function", target=NORM)):
        for y in _ys_of(call):
            seams.copy_slices_for_convolutions(y)
    if not in_checkpoint:  # its graph does not show what else uses a buffer
        writes.save_readings(graph, written)
        writes.gather(graph, written)
    if verdicts or calls:
        module.recompile()
    return verdicts


def _ys_of(call: fx.Node) -> list[fx.Node]:
    return [user for user in call.users if user.args == (call, 0)]


def _is_fused(call: fx.Node) -> bool:
    spec, operands = unpack(call.args)
    return bool(spec.activation) or operands.residual is not None or operands.filters is not None


def _body_of(checkpoint: fx.Node, module: fx.GraphModule) -> fx.GraphModule:
    attribute, *arguments = checkpoint.args
    body = getattr(module, attribute.target)
    for inner, outer in zip(body.graph.find_nodes(op="placeholder"), arguments, strict=False):
        inner.meta[SUBCLASS] = is_subclass_input(outer)
    return body


def _if_unnoticed(node: fx.Node, spec: NormSpec, operands: Operands) -> tuple[NormSpec, Operands]:
    """The call, once it is sure that its result will do for the node's."""
    if [(each.target, each.args) for each in node.users] == [(AS_OURS, (node, operands.x))]:
        return spec, operands._replace(x=_input_of_a_converted_layer(node, operands.x))
    torchs, ours = example(node), torch.empty_like(example(operands.x))
    rounded_to = None if ours.dtype is torchs.dtype else ours.dtype
    difference = Difference(rounded_to, layout=not are_laid_out_alike(torchs, ours))
    if rounded_to is None and not difference.layout:
        return spec, operands
    if spec.norm == "batch":
        raise LeftToInductor("whose result torch lays out unlike their input")
    if torchs.requires_grad and was_written(example(operands.x)):  # torch's backward has a copy
        raise LeftToInductor("whose input is changed in place")
    found = _match(node)  # an activation that will be fused comes before the rounding
    in_line = not found.add and all(len(each.users) == 1 for each in found.nodes[:-1])
    if not goes_unnoticed(found.nodes[-1] if in_line else node, difference):
        raise LeftToInductor("whose dtype or layout the program might notice", _CONVERT)
    return spec, operands


def _input_of_a_converted_layer(node: fx.Node, x: fx.Node) -> fx.Node:
    """Our layer has asked for our dtype and layout, which the operator gives by itself."""
    (asking,) = node.users
    node.meta.update(asking.meta)
    asking.replace_all_uses_with(node)
    node.graph.erase_node(asking)
    if are_laid_out_alike(example(node), torch.empty_like(example(x))):
        return x
    with node.graph.inserting_before(node):
        return add_node(node.graph.call_method, "contiguous", (x,), example(x).contiguous())


def _replace(node: fx.Node, spec: NormSpec, operands: Operands) -> list[writes.Write]:
    """Puts our operator before the node, which becomes its first result."""
    written, graph = writes.count_before(node), node.graph
    buffers = [each for each in (operands.running_mean, operands.running_var) if each is not None]
    with graph.inserting_before(node):
        _, table = fake_forward(*pack(spec, Operands(*map(example, operands))))
        results = [*map(example, (node, *buffers)), table]
        call = add_node(graph.call_function, NORM, pack(spec, operands), results)
        for index, buffer in enumerate(buffers, start=1):
            new = add_node(graph.call_function, operator.getitem, (call, index), example(buffer))
            written.append(writes.store(buffer, new))
    node.target, node.args, node.kwargs = operator.getitem, (call, 0), {}
    return written


def _fuse(call: fx.Node, found: Match) -> Verdict:
    """Has the operator do all that was found, and then a depthwise convolution if it can."""
    (spec, operands), (y, *steps), activation = unpack(call.args), found.nodes, found.activation
    spec = spec._replace(activation=activation.name, negative_slope=activation.slope)
    call.args = pack(spec, operands._replace(residual=found.residual))
    for step in steps:
        step.replace_all_uses_with(y)
        y.graph.erase_node(step)
    name, outcome = fusion_name(bool(found.add), activation.name), fuse_convolution(call, y)
    if outcome == FUSED:
        return Verdict(y, True, "+".join(filter(None, (name, FUSED))))
    return Verdict(y, True, name, apart=outcome or "")


def _match(y: fx.Node) -> Match:
    return match(y, lambda node: activation_call(node.target, node.args, node.kwargs), _allows)


def _allows(found: Match) -> bool:
    y, last = found.nodes[0], found.nodes[-1]
    if not are_alike(example(last), example(y)) or any(map(switches_mode, between(y, last))):
        return False
    if found.last_step == "activation":
        # The backward after an add takes the sign of the activation's input from its output.
        return not found.add or found.activation.slope >= 0
    other = found.residual  # of two norms that meet in an add, the later takes it
    is_add = found.last_step == "add" and are_alike(example(other), example(y))
    if not is_add or other > _producer(y) or is_subclass_input(other):
        return False
    (memory,) = storages([other])
    for node in between(_producer(y), last):
        if node.target is not NORM and memory in storages(node.all_input_nodes):
            return False  # it may have changed the residual
    if ADDS[last.target] and last.args[0] is other:  # which will no longer be changed
        fresh = _producer(other).target in (NORM, *LINEAR_MAPS) or is_torchs_norm(other)
        if not fresh or len(other.users) > 1:
            return False
    return are_laid_out_alike(example(last), example(y))


def _producer(y: fx.Node) -> fx.Node:
    """Our operator, if y is its result. Otherwise y itself."""
    is_ours = y.target is operator.getitem and getattr(y.args[0], "target", None) is NORM
    return y.args[0] if is_ours else y
