"""Stores the new running statistics and counters, with torch's own operators."""

import operator
from collections import Counter
from typing import NamedTuple

import torch
from torch import fx

from .._private import copy_all, is_checkpoint_node, is_plain_fake, never_recompute
from ..ops.library import COPY_AFTER, NORM, SAVED_SUM
from .examples import add_node, example, storages, switches_mode


class Write(NamedTuple):
    buffer: fx.Node
    value: fx.Node
    node: fx.Node  # which stores it, for now


def store(buffer: fx.Node, value: fx.Node) -> Write:
    """By `data`, since torch's batch norm does not count this write in the buffer's version."""
    graph, like = buffer.graph, example(buffer)
    data = add_node(graph.call_function, getattr, (buffer, "data"), like)
    return Write(buffer, value, add_node(graph.call_method, "copy_", (data, value), like))


def count_before(norm: fx.Node) -> list[Write]:
    """The layer's `num_batches_tracked.add_(1)`, if it has one."""
    node = norm.prev
    if node.op != "call_method" or node.target != "add_" or node.users or node.kwargs:
        return []
    counter, step = node.args
    if not is_plain_fake(value := example(counter)) or value.dtype is not torch.int64:
        return []
    if value.ndim or type(step) is not int:
        return []
    with node.graph.inserting_before(node):
        counted = add_node(node.graph.call_function, operator.add, (counter, step), value + step)
        write = store(counter, counted)
    node.graph.erase_node(node)
    return [write]


def save_readings(graph: fx.Graph, writes: list[Write]) -> None:
    """Has the backward keep what the model computes from a buffer that the graph changes.

    Inductor would compute it again, from the changed buffer.
    """
    sums = graph.find_nodes(op="call_function", target=SAVED_SUM)
    changed = {
        *storages(write.buffer for write in writes),
        *storages(node.args[0] for node in sums),
    }
    for node in graph.nodes:
        reads = changed.intersection(storages(node.all_input_nodes))
        if reads and node.target is not NORM and not is_checkpoint_node(node):
            never_recompute(node)
        if reads and node.target in ("clone", torch.clone) and not example(node).requires_grad:
            _keep_a_copy(node)


def _keep_a_copy(clone: fx.Node) -> None:
    """Inductor may drop a clone even if it is to be saved, but never an operator of ours."""
    readers = list(clone.users)
    with clone.graph.inserting_after(clone):
        kept = add_node(clone.graph.call_function, COPY_AFTER, (clone, clone), example(clone))
    for reader in readers:
        reader.replace_input_with(clone, kept)


def gather(graph: fx.Graph, writes: list[Write]) -> None:
    """Makes one launch of the many writes to buffers that only their own layer uses.

    Each waits for the graph's end, or for an earlier change of stream or mode.
    """
    if not writes:
        return
    sharers = Counter(storages(graph.find_nodes(op="placeholder")))
    private = {
        write.node: write
        for write in writes
        if write.buffer.op == "placeholder"
        and len(write.buffer.users) == 2  # the new value's, and the write
        and sharers[example(write.buffer).untyped_storage()] == 1
    }
    waiting: list[Write] = []
    for node in graph.nodes if copy_all else ():
        if node in private:
            waiting.append(private[node])
            data = node.args[0]
            graph.erase_node(node)
            graph.erase_node(data)
        elif waiting and switches_mode(node):
            buffers, values, _ = map(list, zip(*waiting, strict=True))
            with graph.inserting_before(node):
                graph.call_function(copy_all, (buffers, values))
            waiting = []
