"""Spares the copies where Inductor's tensors meet our operators'."""

import operator
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from .._private import before_lowering, ordered_like
from ..ops.library import LIKE_X, Places
from .examples import add_node, example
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
    """Gives a convolution that reads a slice of y a dense copy, which Inductor drops if it can.

    Otherwise the backward keeps all of y, and torch copies the slice itself in both directions.
    """
    for piece in [user for user in y.users if user.target in _SLICES and user.args[:1] == (y,)]:
        for reader in list(piece.users):
            if reader.target in LINEAR_MAPS and reader.args[:1] == (piece,):
                with y.graph.inserting_before(reader):
                    copy = add_node(y.graph.call_method, "clone", (piece,), example(piece).clone())
                reader.update_arg(0, copy)
        copy_slices_for_convolutions(piece)
