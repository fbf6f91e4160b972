"""Spares the copies where Inductor's tensors meet our operators'."""

import operator
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from .._private import before_lowering, ordered_like
from ..ops.library import LIKE_X, RECOMPUTED, STAND_IN, Places
from ..ops.schema import unpack
from .examples import add_node, between, example, switches_mode
from .readers import LINEAR_MAPS

_SLICES = operator.getitem, "chunk", "split", "narrow", torch.chunk, torch.split, torch.narrow


@cache
def share_layouts() -> None:
    """Has Inductor write dy and the residual in x's layout.

    Left to itself, it makes the gradient of a `split` contiguous, and we would transpose it back.
    """
    for op, places in LIKE_X.items():
        before_lowering(op, partial(_with_a_shared_layout, places))


def _with_a_shared_layout(places: Places, *given: Any) -> list[Any]:
    arguments = list(given)
    if given[places.tensor] is not None:
        arguments[places.tensor] = ordered_like(given[places.x], given[places.tensor])
    return arguments


def copy_slices_for_convolutions(y: fx.Node) -> None:
    """Gives a convolution that reads a slice of y a dense copy, if possible made from x.

    Otherwise the backward keeps all of y, and torch copies the slice itself in both directions.
    A copy that is made from x is not kept either, since the backward can make it again.
    """
    pieces = _slices_of(y)
    readers = sorted({user for each in (y, *pieces) for user in each.users} - {*pieces})
    for index, reader in enumerate(readers):
        if reader.target in LINEAR_MAPS and reader.args and (piece := reader.args[0]) in pieces:
            unchanged = all(earlier.target in LINEAR_MAPS for earlier in readers[:index])
            with y.graph.inserting_before(reader):
                if unchanged and _can_recompute(piece, y, reader):
                    create, target, args = (
                        y.graph.call_function,
                        STAND_IN,
                        (_again(piece, y), piece),
                    )
                else:
                    create, target, args = y.graph.call_method, "clone", (piece,)
                reader.update_arg(0, add_node(create, target, args, example(piece).clone()))


def _slices_of(whole: fx.Node) -> list[fx.Node]:
    """And theirs."""
    own = [user for user in whole.users if user.target in _SLICES and user.args[:1] == (whole,)]
    return own + [deeper for piece in own for deeper in _slices_of(piece)]


def _can_recompute(piece: fx.Node, y: fx.Node, reader: fx.Node) -> bool:
    """If x and the table decide it: the slice is a constant one, of a plain batch norm."""
    if piece is not y:
        return len(piece.all_input_nodes) == 1 and _can_recompute(piece.args[0], y, reader)
    spec, operands = unpack(y.args[0].args)
    plain = spec.norm == "batch" and operands.residual is None and operands.filters is None
    return plain and not any(map(switches_mode, between(y, reader)))


def _again(piece: fx.Node, y: fx.Node) -> fx.Node:
    """The same slice of a recomputed y. Inductor computes no more of that than the slice."""
    graph, call = y.graph, y.args[0]
    if piece is not y:
        whole = _again(piece.args[0], y)
        return graph.node_copy(piece, lambda _: whole)
    (spec, operands), results = unpack(call.args), example(call)
    with graph.inserting_before(call.next):  # where x is sure to be as the norm read it
        table = add_node(
            graph.call_function, operator.getitem, (call, len(results) - 1), results[-1]
        )
        arguments = operands.x, table, spec.activation, spec.negative_slope
        return add_node(graph.call_function, RECOMPUTED, arguments, torch.empty_like(example(y)))
