"""Spares the copies where Inductor's tensors meet our operators'."""

import operator
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._private import before_lowering, is_view, ordered_like
from ..ops.library import LIKE_X, RECOMPUTED, STAND_IN, Places
from ..ops.schema import unpack
from .examples import add_node, are_laid_out_alike, between, example, switches_mode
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
            # Any other kind of reader might have written to y.
            unchanged = all(earlier.target in LINEAR_MAPS for earlier in readers[:index])
            again = _recompute(piece, y, reader) if unchanged else None
            with y.graph.inserting_before(reader):
                dense = example(piece).clone()
                if again is None:
                    copy = add_node(y.graph.call_method, "clone", (piece,), dense)
                else:
                    copy = add_node(y.graph.call_function, STAND_IN, (again, piece), dense)
            reader.update_arg(0, copy)


def _slices_of(whole: fx.Node) -> list[fx.Node]:
    """The views that slice it, and their slices. Indexing that makes a copy is left out."""
    own = [user for user in whole.users if user.target in _SLICES and user.args[:1] == (whole,)]
    views = [each for each in own if not torch.is_tensor(example(each)) or is_view(example(each))]
    return views + [deeper for piece in views for deeper in _slices_of(piece)]


def _recompute(piece: fx.Node, y: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The piece, made from x. None unless it is some channels of a plain batch norm's result."""
    call, channels = y.args[0], _channels_in(example(piece), example(y))
    (spec, operands), results = unpack(call.args), example(call)
    plain = spec.norm == "batch" and operands.residual is None and operands.filters is None
    if not (plain and channels) or any(map(switches_mode, between(y, reader))):
        return None
    create = y.graph.call_function
    with y.graph.inserting_before(call.next):  # where x is sure to be as the norm read it
        table = add_node(create, operator.getitem, (call, len(results) - 1), results[-1])
        where, activation = (channels.start, channels.stop), (spec.activation, spec.negative_slope)
        arguments = operands.x, table, *where, *activation
        return add_node(create, RECOMPUTED, arguments, example(piece).clone())


def _channels_in(view: Any, whole: Any) -> range | None:
    """The range of the whole's channels that the view is, if it is a constant one."""
    if view.ndim != whole.ndim or not are_laid_out_alike(view, whole):
        return None
    same = (statically_known_true(m == n) for m, n in zip(view.shape, whole.shape, strict=True))
    if not all(equal or axis == 1 for axis, equal in enumerate(same)):
        return None
    start, length = view.storage_offset() // whole.stride(1), view.shape[1]
    return range(start, start + length) if type(start) is type(length) is int else None
