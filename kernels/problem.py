"""What a back end is given: checked, dense and not empty, with channels in memory order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from .activations import Activation
from .arrays import Array
from .forms import Layout, contiguous_form, dense_form
from .places import Place
from .records import STATISTICS_ROWS, Table


@dataclass(slots=True, eq=False)
class Statistics:
    """The per-channel values that a forward leaves for its backward: `records.MEAN` and so on."""

    array: Array
    layout: Layout

    @classmethod
    def empty(cls, place: Place, layout: Layout) -> Statistics:
        pitch = -(-layout.channels // 4) * 4  # cuDNN needs every row 16-byte aligned
        form = contiguous_form((STATISTICS_ROWS, pitch), layout.working.dtype.real)
        # A temporary, because a captured graph writes it even if the caller drops `saved`.
        return cls(place.temporary(form), layout)

    @property
    def table(self) -> Table:
        return Table(self.array.address, self.array.form.strides[0])

    def row(self, index: int) -> Array:
        """One statistic, in the shape of x's channel axes."""
        form, layout = self.array.form, self.layout
        shaped = dense_form(layout.channel_shape, layout.channel_order, form.dtype)
        return self.array.seen_as(shaped, index * form.strides[0])


@dataclass(frozen=True, slots=True)
class Mask:
    """The reserve that our own kernels leave after a residual: see `Fusion.mask`."""

    bits: Array


class Outline(NamedTuple):
    """What is known of a job before anything is allocated: enough to refuse it for its size."""

    layout: Layout
    tensors: tuple[Array | None, ...]  # as the caller gave them
    training: bool
    reduces: bool
    fused: bool = False


@dataclass(slots=True)
class Forward:
    place: Place
    layout: Layout
    x: Array
    y: Array
    weight: Array | None
    bias: Array | None
    running_mean: Array | None
    running_var: Array | None
    counter: Array | None  # on x's device; the back end counts it up
    statistics: Statistics
    training: bool
    momentum: float | None  # None: 1 / (counter + 1)
    eps: float
    ddof: int
    running_ddof: int
    activation: Activation
    residual: Array | None
    reserve: Any = None  # a back end may leave here what only its own backward can use


@dataclass(slots=True)
class Backward:
    place: Place
    layout: Layout
    x: Array
    dy: Array
    dx: Array
    dweight: Array | None
    dbias: Array | None
    statistics: Statistics
    training: bool
    eps: float
    ddof: int
    activation: Activation
    dresidual: Array | None
    reserve: Any
