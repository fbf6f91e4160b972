"""What a back end is given to plan: checked and dense, with channels in memory order."""

from typing import NamedTuple

from .convolution import Convolution
from .formulas.activations import IDENTITY, Activation
from .formulas.structs import STATISTICS_ROWS, StatsPtr
from .tensor.array import Array
from .tensor.layout import ReductionView, TensorLayout, dense_layout, row_major


class Statistics(NamedTuple):
    """What a forward leaves for its backward: `structs.StatsPtr` describes it."""

    array: Array
    view: ReductionView

    @property
    def table(self) -> StatsPtr:
        return StatsPtr(self.array.address, self.array.layout.strides[0])

    def row(self, index: int) -> Array:
        """One statistic, in the shape of x's channel axes, or else (samples, groups)."""
        layout, view = self.array.layout, self.view
        if view.groups is None:
            shaped = dense_layout(view.channel_shape, view.channel_order, layout.dtype)
        else:
            shaped = row_major((view.samples, view.groups), layout.dtype)
        return self.array.seen_as(shaped, index * layout.strides[0])


def statistics_pitch(channels: int) -> int:
    return (channels + 3) // 4 * 4  # cuDNN needs every row 16-byte aligned


def statistics_layout(view: ReductionView, further_rows: int = 0) -> TensorLayout:
    columns = max(view.channels, view.samples * (view.groups or 0))
    rows = STATISTICS_ROWS + further_rows
    return row_major((rows, statistics_pitch(columns)), view.working.dtype.acc)


class Forward(NamedTuple):
    view: ReductionView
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
    totals: Array | None = None  # every rank's moments, in a synchronised norm
    convolution: Convolution | None = None  # y is then its result
    filters: Array | None = None

    @property
    def fused(self) -> bool:
        return self.residual is not None or self.activation.kind != IDENTITY


class Backward(NamedTuple):
    view: ReductionView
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
    totals: Array | None = None  # every rank's sums, in a synchronised norm
    convolution: Convolution | None = None
    dfilters: Array | None = None

    @property
    def fused(self) -> bool:
        return self.dresidual is not None or self.activation.kind != IDENTITY
