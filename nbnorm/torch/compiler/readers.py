"""Whether a program could tell our result from torch's, which has another dtype or layout.

It cannot if every path from the result ends in a layer that loses the difference, and passes only
through calls that are known not to mind it. Any other call, and the graph's output, might.
"""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from .._private import is_plain_fake
from ..patterns import ADDS, activation_call
from .examples import are_laid_out_alike, example

LINEAR_MAPS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
    functional.linear,
)
# Each value that these return is one that they were given, so it may be rounded before or after.
_SELECTIONS = (
    *("transpose", "permute", "movedim", torch.transpose, torch.permute, torch.movedim),
    *(torch.cat, torch.concat),
)
# So do these, but rounding makes ties, which send the gradient elsewhere.
_MAXIMA = functional.max_pool1d, functional.max_pool2d, functional.max_pool3d
_AVERAGES = functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d


class Difference(NamedTuple):
    rounded_to: Any  # our dtype, if it is not torch's
    layout: bool


def goes_unnoticed(node: fx.Node, difference: Difference) -> bool:
    pending, seen = [node], {node}
    while pending:
        value = pending.pop()
        for reader in value.users:
            if not is_plain_fake(example(reader)) or "out" in reader.kwargs:
                return False
            if reader in seen or _loses(reader, value, difference):
                continue
            if not _passes_on(reader, difference):
                return False
            seen.add(reader)
            pending.append(reader)
    return True


def _loses(reader: fx.Node, value: fx.Node, difference: Difference) -> bool:
    if reader.target not in LINEAR_MAPS or reader.args[:1] != (value,):
        return False
    if value in (*reader.args[1:], *reader.kwargs.values()):
        return False
    given, result = example(value), example(reader)
    if difference.rounded_to not in (None, result.dtype):  # or else autocast rounds its input so
        return False
    if not difference.layout or reader.target is functional.linear:
        return True
    # If a contiguous input gives a result that is only channels-last, the weight has decided that.
    last = _is_contiguous(result.movedim(1, -1)) and not _is_contiguous(result)
    return _is_contiguous(given) and last


def _passes_on(reader: fx.Node, difference: Difference) -> bool:
    exact = difference.rounded_to is None
    if call := activation_call(reader.target, reader.args, reader.kwargs):
        return exact or call.name in (None, "relu")
    if reader.target in _MAXIMA:
        return exact or not example(reader).requires_grad
    return reader.target in _SELECTIONS or (exact and reader.target in (*ADDS, *_AVERAGES))


def _is_contiguous(value: Any) -> bool:
    return are_laid_out_alike(value, value.new_empty(value.shape))
