"""What the forward and the backward return, besides y."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .backends import Choice
from .kernels import checks
from .kernels.arrays import Array
from .kernels.forms import contiguous_form
from .kernels.places import place_of
from .kernels.problem import Statistics
from .kernels.records import INVSTD, MEAN, MEAN_LOW, WEIGHT
from .kernels.staging import Stage


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """A forward, as its backward needs to know it."""

    x: Array
    statistics: Statistics
    weight: Array | None  # only for its form: the values are in `statistics`
    bias: Array | None
    training: bool
    eps: float
    ddof: int
    choice: Choice
    x_overwritten: bool = False
    reserve: Any = None


class Saved:
    """Pass it to `batch_norm_backward`. It refers to x, and owns all else that it needs."""

    __slots__ = ("_record", "backend")

    def __init__(self, record: Record, backend: str | None) -> None:
        self._record = record
        self.backend = backend
        """The name of the back end that ran the forward; None from `from_statistics`."""

    @property
    def mean(self) -> Any:
        """The mean that x was normalized with, in the shape of x's channel axes."""
        return self._statistic(MEAN)

    @property
    def invstd(self) -> Any:
        """1 / sqrt(variance + eps), in the shape of x's channel axes."""
        return self._statistic(INVSTD)

    @classmethod
    def from_statistics(
        cls,
        x: Any,
        weight: Any,
        mean: Any,
        invstd: Any,
        *,
        training: bool = True,
        ddof: int = 0,
        channel_axis: int | tuple[int, ...] = 1,
        bias: Any = None,
    ) -> Saved:
        """For the backward of a forward that ran elsewhere.

        `bias` only lends dbias its shape and dtype; without it, dbias follows `weight`.
        """
        tensor, layout = checks.tensor(x, channel_axis)
        scales = checks.optional_per_channel(weight, "weight", tensor, layout)
        biases = checks.optional_per_channel(bias, "bias", tensor, layout) or scales
        means = checks.per_channel(mean, "mean", tensor, layout)
        invstds = checks.per_channel(invstd, "invstd", tensor, layout)
        training, ddof = checks.flag(training, "training"), checks.degrees_of_freedom(ddof, "ddof")
        if training:
            checks.enough_values(tensor, layout, ddof, "ddof")

        with place_of(tensor) as place, place.computing():
            stage, statistics = Stage(place, layout), Statistics(place, layout)

            def flat(array: Array) -> Any:
                form = contiguous_form((layout.channels,), array.form.dtype)
                return place.view(stage.per_channel(array).seen_as(form))

            table, given = place.view(statistics.array)[:, : layout.channels], flat(means)
            table[MEAN], table[INVSTD] = given, flat(invstds)
            table[MEAN_LOW] = given - table[MEAN] if given.itemsize > table.itemsize else 0
            table[WEIGHT] = 1 if scales is None else flat(scales)
        return cls(Record(tensor, statistics, scales, biases, training, 0.0, ddof, "auto"), None)

    def __repr__(self) -> str:
        shape, training = self._record.x.form.shape, self._record.training
        return f"Saved(shape={shape}, training={training}, backend={self.backend!r})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Saved refers to x by address, so it cannot be copied or pickled; "
            "keep its mean and invstd, and use Saved.from_statistics"
        )

    def _statistic(self, row: int) -> Any:
        statistics = self._record.statistics
        return place_of(statistics.array).native_view(statistics.row(row))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Gradients:
    """A parameter's gradient has its shape and dtype, and is None if it was absent."""

    dx: Any
    dweight: Any
    dbias: Any
