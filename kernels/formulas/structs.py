"""The named tuples that kernels compute with, and those that they are launched with.

In a kernel's arguments an `int` is an int64 and a `float` a float64.
"""

from typing import Any, NamedTuple

Address = Any  # an int64 in a kernel, and a Pointer in a launch plan; 0 if absent
Real = Any  # float32 in kernels for 16- and 32-bit data, float64 in those for float64


class Moments(NamedTuple):
    """Some values of one channel, summed up. Their mean is `mean + mean_low`."""

    size: Real
    mean: Real
    mean_low: Real  # what rounding took from `mean`: it matters when the offset dwarfs the spread
    m2: Real  # the sum of squared deviations from the mean


class Sums(NamedTuple):
    """What the backward needs to know about some values of one channel."""

    dy: Real
    dy_deviation: Real  # the sum of dy * (x - saved mean)


class Coefficients(NamedTuple):
    """What an elementwise pass needs to know about a channel; see `formulas`."""

    centre: Real
    scale: Real
    shift: Real
    slope: Real


class Saved(NamedTuple):
    """A channel's column of the Table below."""

    mean: Real
    mean_low: Real
    invstd: Real
    weight: Real
    bias: Real


class Parameter(NamedTuple):
    """One value per channel, of a type that is only known at run time."""

    address: Address
    code: int  # a `Dtype.code`, or `dtypes.ABSENT`


class Table(NamedTuple):
    """The saved statistics: a row for each of the indices below, a column for each channel."""

    address: Address
    pitch: int  # bytes from one row to the next


MEAN, MEAN_LOW, INVSTD, WEIGHT, BIAS, M2 = range(6)  # the table starts as an array of means
STATISTICS_ROWS = 6


class Fusion(NamedTuple):
    """What follows the normalization in the same pass."""

    kind: int  # an `Activation`, field by field
    slope: float
    residual: Address  # in the backward, its gradient; 0 if there is none
    mask: Address  # after a residual, a bit for each element: whether it passed the kink; or 0
    saved: Table  # from which the backward otherwise recomputes the activation's input


class Partials(NamedTuple):
    """A (parts, channels) array of Moments or Sums, which a reducing pass leaves to be merged."""

    address: Address
    parts: int
    channels: int


class Running(NamedTuple):
    mean: Parameter
    variance: Parameter
    per_m2: float  # 1 / (count - running_ddof)
    momentum: float
    counter: Address  # if not 0, the address of the batches seen so far, which sets the momentum
    tally: Address  # if not 0, the address of a count that nothing reads, for channel 0 to raise


class Training(NamedTuple):
    weight: Parameter
    bias: Parameter
    saved: Table
    running: Running
    per_m2: float  # 1 / (count - ddof)
    eps: float


class Inference(NamedTuple):
    weight: Parameter
    bias: Parameter
    saved: Table
    mean: Parameter
    variance: Parameter
    eps: float


class Gradients(NamedTuple):
    dweight: Parameter
    dbias: Parameter
    saved: Table
    per_value: float  # 1 / count
    per_m2: float  # 1 / (count - ddof)
