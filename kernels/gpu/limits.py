"""Refuses a tensor that is too large for the GPU kernels, before it costs any memory."""

from __future__ import annotations

from ..problem import Outline
from ..staging import taken_as_it_is
from .geometry import VECTOR_BYTES
from .plan import check_limits
from .policy import AUTOMATIC, INDEX_LIMIT, Policy, Shape


def admit(outline: Outline, policy: Policy = AUTOMATIC) -> None:
    layout, form = outline.layout, outline.layout.working
    if form.size < INDEX_LIMIT:
        return
    # New arrays are aligned, and so are the copies that stand in for others.
    aligned = not any(
        tensor.address % VECTOR_BYTES and taken_as_it_is(tensor, form)
        for tensor in filter(None, outline.tensors)
    )
    shape = Shape(layout.outer, layout.channels, layout.inner, form.dtype, aligned)
    check_limits(outline.reduces, shape, policy)
