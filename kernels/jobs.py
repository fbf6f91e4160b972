"""What a back end is given to plan: checked and dense, with channels in memory order."""

from __future__ import annotations

from typing import NamedTuple

from .formulas.activations import Activation
from .formulas.structs import STATISTICS_ROWS, Table
from .tensor.array import Array
from .tensor.layout import Form, Layout, contiguous_form, dense_form


class Statistics(NamedTuple):
    """The per-channel values that a forward leaves for its backward: `records.MEAN` and so on."""

    array: Array
    layout: Layout

    @property
    def table(self) -> Table:
        return Table(self.array.address, self.array.form.strides[0])

    def row(self, index: int) -> Array:
        """One statistic, in the shape of x's channel axes."""
        form, layout = self.array.form, self.layout
        shaped = dense_form(layout.channel_shape, layout.channel_order, form.dtype)
        return self.array.seen_as(shaped, index * form.strides[0])


def statistics_form(layout: Layout) -> Form:
    pitch = -(-layout.channels // 4) * 4  # cuDNN needs every row 16-byte aligned
    return contiguous_form((STATISTICS_ROWS, pitch), layout.working.dtype.real)


class Forward(NamedTuple):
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


class Backward(NamedTuple):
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
    reserve: dict[str, Array]  # what this back end's own forward left, if it ran that
