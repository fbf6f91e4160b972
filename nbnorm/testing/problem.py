"""A problem is a short recipe for a case. Its repr is all that is needed to make it again."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np

from ..kernels.dtypes import FLOATS
from ..kernels.gpu import policy
from .arrays.transfer import channels_last, stored_like
from .oracle.cases import Case
from .oracle.tolerances import y_scale
from .reference import CLAMPED, KINKS, SMOOTH, distance_to_a_kink

View = Literal["dense", "unaligned", "sliced", "reversed", "some_channels"]
CompanionView = Literal["like_x", "dense", "other_layout", "broadcast", "some_channels"]
Out = Literal["new", "given", "in_place"]
Outlier = Literal["first", "last", "anywhere"]
Norm = Literal["batch", "group", "instance"]
Pattern = Literal["samples", "ramp", "relu"]
NonFinite = Literal["nan_in_x", "inf_in_x", "nan_in_dy", "inf_in_dy"]

LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "channels_first": np.ascontiguousarray,
    "channels_last": channels_last,
    "transposed": np.asfortranarray,
}
OUTLIER_SPREADS = 1e4
OTHER_CHANNELS = 8  # beside a slice: a whole number of vectors in every dtype
OPTIONS = (
    "training",
    "momentum",
    "eps",
    "channel_axis",
    "ddof",
    "running_ddof",
    "activation",
    "negative_slope",
)


Family = Literal["on_chip", "slabs", "planar", "interleaved"]
KERNELS: dict[Family | None, policy.Family] = {
    "on_chip": "nchw_persistent",
    "slabs": "nhwc_persistent",
    "planar": "nchw_multipass",
    "interleaved": "nhwc_multipass",
}


class Plan(NamedTuple):
    """A launch plan to force on the GPU kernels: `Policy`'s fields, under their public names."""

    family: Family | None = None
    scalar: bool = False
    threads: int | None = None
    blocks: int | None = None
    lanes: int | None = None  # tile_vectors
    teams: int | None = None  # tiles
    held: int | None = None  # cached


def policy_of(plan: Plan) -> policy.Policy:
    return policy.Policy(KERNELS.get(plan.family), *plan[1:])


@dataclass(frozen=True, repr=False)
class Problem:
    """Each default is the plainest choice, which shrinking tends to."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "channels_first"
    channel_axis: int | tuple[int, ...] = 1
    training: bool = True
    eps: float = 1e-5
    momentum: float | None = 0.1
    ddof: int = 0
    running_ddof: int = 1
    activation: str | None = None
    negative_slope: float = 0.1
    residual: bool = False
    weight: bool = True
    bias: bool = True
    running: bool = True
    parameter_dtype: str | None = None  # None: float32, or float64 for float64
    view: View = "dense"
    dy_view: CompanionView = "like_x"
    residual_view: CompanionView = "like_x"
    out: Out = "new"  # where y and dx go; in place, dx overwrites dy
    scale: float = 1.0  # about each channel's spread
    offset: float = 0.0  # about each channel's distance from zero, in spreads
    constant: bool = False  # every third channel has no spread
    outlier: Outlier | None = None  # where each channel has one enormous value
    dy_scale: float = 1.0
    dy_offset: float = 0.0
    plan: Plan | None = None
    seed: int = 0
    norm: Norm = "batch"
    num_groups: int = 1  # of group norm
    pattern: Pattern | None = None  # None: a channel's values are independent and alike
    zero_weights: bool = False  # every other one
    non_finite: NonFinite | None = None  # one such value
    batches: int = 0  # tracked so far, for momentum=None
    reused: bool = False  # a call with other values has just used the same memory
    backward_ddof: int | None = None  # in dx's term for the variance, if it is not ddof
    zeros_in_dy: bool = False  # about half of it, as after a ReLU or dropout
    dead: bool = False  # in inference, every third channel is constant, with a running_var of 0
    weight_scale: float = 1.0  # about each weight's size
    filter_size: int | None = None  # of a depthwise convolution that follows
    stride: int = 1

    def __repr__(self) -> str:
        return recipe("Problem", self)

    @property
    def channel_axes(self) -> tuple[int, ...]:
        axes = np.atleast_1d(self.channel_axis)
        return tuple(sorted(int(axis) % len(self.shape) for axis in axes))

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        kept = self.channel_axes
        return tuple(axis for axis in range(len(self.shape)) if axis not in kept)

    @property
    def groups_in_a_sample(self) -> int | None:
        """None if the statistics are the whole batch's, or the running ones."""
        groups = {"batch": None, "group": self.num_groups, "instance": self.shape[1]}
        return groups[self.norm] if self.training else None

    @property
    def count(self) -> int:
        """Values that share a mean."""
        if self.groups_in_a_sample:
            return prod(self.shape[1:]) // self.groups_in_a_sample
        return prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def lacks(self) -> str | None:
        """What it would need to be valid."""
        if self.residual and self.activation in (*SMOOTH, *CLAMPED):
            return f"no residual with {self.activation}"
        if self.non_finite and not (
            self.eps and self.non_finite in non_finite_for(self.activation)
        ):
            return f"a positive eps, and an activation that is sure to pass on {self.non_finite}"
        if self.filter_size and (len(self.shape), self.channel_axis) != (4, 1):
            return "four axes, with the channels second, before a convolution"
        if self.norm != "batch" and self.channel_axis != 1:
            return "its channels on axis 1"
        if self.norm == "instance" and len(self.shape) < 3:
            return "three or more axes"
        if self.norm == "group" and self.shape[1] % self.num_groups:
            return f"channels that {self.num_groups} groups divide"
        if self.norm == "group" and not self.training:
            return "training=True for group norm"
        if self.momentum is None and not (self.running and self.norm == "batch"):
            return "a batch norm's running statistics"
        if not self.training:
            return None if self.running else "running statistics"
        enough = self.count > max(self.ddof, self.running_ddof, 1)
        each = "group" if self.norm == "group" else "channel"
        return None if enough else f"more than one value per {each}"

    @property
    def is_valid(self) -> bool:
        return self.lacks is None

    def case(self) -> Case:
        """The arrays, as NumPy's."""
        random = np.random.default_rng([self.seed, *self.shape])
        values = self._activations(random)
        dy = (random.standard_normal(self.shape) + self.dy_offset) * self.dy_scale
        if self.zeros_in_dy:
            dy[random.random(self.shape) < 0.5] = 0
        dy = dy.astype(values.dtype)
        options = {name: getattr(self, name) for name in OPTIONS}
        arrays = self._parameters(values, random)
        if self.residual:
            residual = random.standard_normal(self.shape).astype(values.dtype)
            arrays["residual"] = self._beside_x(residual, self.residual_view)
        case = Case(
            self._stored(values, self.view),
            dy,
            **arrays,
            options=options,
            num_groups=self.groups_in_a_sample,
            backward_ddof=self.backward_ddof,
        )
        if self.filter_size:
            dtype = self.parameter_dtype and FLOATS[self.parameter_dtype].numpy
            case = case.with_convolution(self.filter_size, self.stride, dtype, self.seed)
        if self.non_finite:
            self._plant(self.non_finite, case, random)
        return replace(case, dy=self._beside_x(case.dy, self.dy_view)).off_the_kink()

    def _plant(self, non_finite: NonFinite, case: Case, random: np.random.Generator) -> None:
        """In dy it goes to a unit that is clearly off, if there is one, where it must stop."""
        value, _, name = non_finite.split("_")
        # A broadcast dy keeps only its first sample.
        tensor = case.x if name == "x" else case.dy[:1] if self.dy_view == "broadcast" else case.dy
        place = tuple(random.integers(tensor.shape))
        if name == "dy" and self.activation in KINKS:
            exact = case.forward()
            clearance = distance_to_a_kink(exact.z, self.activation) / y_scale(exact)
            ranked = (np.minimum(clearance, 1) + exact.off * (clearance > 0.1)).reshape(self.shape)
            if follows := case.convolution:  # all the units that it reaches should be so
                ranked = follows.of_ones().convolve(ranked - 2)
            place = np.unravel_index(ranked[: len(tensor)].argmax(), tensor.shape)
        tensor[place] = float(value)

    def earlier_case(self) -> Case | None:
        """The values that the memory held in the call before."""
        return replace(self, seed=self.seed + 1).case() if self.reused else None

    def _activations(self, random: np.random.Generator) -> Any:
        if groups := self.groups_in_a_sample:
            within = self.shape[1] // groups, *self.shape[2:]
            return self._rows(random, self.shape[0], groups, within).reshape(self.shape)
        kept = [self.shape[axis] for axis in self.channel_axes]
        within = tuple(self.shape[axis] for axis in self.reduced_axes)
        x = self._rows(random, 1, prod(kept), within).reshape(*kept, *within)
        return np.moveaxis(x, range(len(kept)), self.channel_axes)

    def _rows(
        self, random: np.random.Generator, samples: int, groups: int, within: tuple[int, ...]
    ) -> Any:
        """A row of values for each statistic. In x, a row has the shape `within`."""
        rows = samples * groups
        x = _patterned(random.standard_normal((rows, self.count)), self.pattern, within, random)
        x *= random.uniform(0.5, 2, (rows, 1))
        if self.outlier:
            anywhere = random.integers(self.count, size=rows)
            places: dict[str, Any] = {"first": 0, "last": -1, "anywhere": anywhere}
            x[np.arange(rows), places[self.outlier]] = OUTLIER_SPREADS
        if self.constant or self.dead:
            x[::3] = 0
        signs = random.choice([-1, 1], (groups, 1))
        if self.pattern != "relu":  # whose zeros stay zeros
            x += random.standard_normal((rows, 1))
        x += np.tile(self.offset * signs * random.uniform(0.5, 1, (groups, 1)), (samples, 1))
        dtype = FLOATS[self.dtype].numpy
        room = float(ml_dtypes.finfo(dtype).max) / 8  # a shifted copy must be finite too
        x *= min(self.scale, room / max(float(np.abs(x).max()), 1))
        return x.astype(dtype)

    def _parameters(self, x: Any, random: np.random.Generator) -> dict[str, Any]:
        """Running statistics are near the batch's own, as those of a trained layer are."""
        wide, real = x.astype(np.float64), FLOATS[self.dtype].acc
        mean, variance = wide.mean(self.reduced_axes), wide.var(self.reduced_axes)
        variance = (variance + self.scale**2) * random.uniform(0.5, 2, mean.shape)
        weight, bias, drift = random.standard_normal((3, *mean.shape))
        dtype = FLOATS[self.parameter_dtype or real.name].numpy
        arrays = {}
        if self.weight:
            if self.zero_weights:
                weight.flat[::2] = 0
            arrays["weight"] = (weight * self.weight_scale).astype(dtype)
        if self.bias:
            arrays["bias"] = bias.astype(dtype)
        if self.momentum is None:
            arrays["num_batches_tracked"] = np.array([self.batches], np.int64)
        if self.running and self.norm != "group":
            spread = np.sqrt(variance)
            if self.dead and not self.training:
                variance.flat[::3], spread.flat[::3] = 0, self.eps**0.5
            arrays["running_mean"] = (mean + drift * spread).astype(real.numpy, "C")
            arrays["running_var"] = variance.astype(real.numpy, "C")
        return arrays

    def _beside_x(self, values: Any, view: CompanionView) -> Any:
        if view == "broadcast":
            return np.broadcast_to(values[:1], values.shape)
        if view == "other_layout":
            other = "channels_last" if self.layout == "channels_first" else "channels_first"
            return _stored(values, other, "dense")
        if view == "some_channels":  # with other gaps than x's
            return some_channels(values, self.layout, self.channel_axes[0], 2 * OTHER_CHANNELS)
        return self._stored(values, self.view if view == "like_x" else "dense")

    def _stored(self, values: Any, view: View) -> Any:
        if view == "some_channels":
            return some_channels(values, self.layout, self.channel_axes[0], OTHER_CHANNELS)
        return _stored(values, self.layout, view)


def non_finite_for(activation: str | None) -> tuple[NonFinite, ...]:
    """An activation may rightly turn an infinity in x into a number."""
    if activation is None:
        return get_args(NonFinite)
    return ("nan_in_dy", "inf_in_dy", *(() if activation in CLAMPED else ("nan_in_x",)))


def _patterned(
    x: Any, pattern: Pattern | None, within: tuple[int, ...], random: np.random.Generator
) -> Any:
    """Rows whose parts differ, so that a part's statistics cannot pass for the whole's."""
    if pattern == "samples":
        parts = (len(x), next((length for length in within if length > 1), 1), 1)
        scales, means = random.uniform(0.25, 1.5, parts), random.standard_normal(parts)
        return (x.reshape(*parts[:2], -1) * scales + means).reshape(x.shape)
    if pattern == "ramp":
        return x / 2 + np.linspace(-1.5, 1.5, x.shape[1])
    return np.maximum(x, 0) if pattern == "relu" else x


def some_channels(values: Any, layout: str, axis: int, others: int) -> Any:
    """The values as a slice of a tensor that has `others` more channels."""
    shape = [length + others * (each == axis) for each, length in enumerate(values.shape)]
    wider = LAYOUTS[layout](np.zeros(shape, values.dtype))
    return stored_like(np.split(wider, [values.shape[axis]], axis)[0], values)


def _stored(values: Any, layout: str, view: View) -> Any:
    arrange = LAYOUTS[layout]
    if view == "sliced":
        wider = np.zeros((*values.shape[:-1], values.shape[-1] + 1), values.dtype)
        return stored_like(arrange(wider)[..., :-1], values)
    dense = arrange(values.copy())
    if view == "dense":
        return dense
    if view == "reversed":
        return stored_like(dense[::-1], values)
    return stored_like(dense, values, skew=values.itemsize)


def recipe(name: str, problem: Any) -> str:
    """The call that makes a dataclass again, without the fields that have their defaults."""
    chosen = (f.name for f in fields(problem) if getattr(problem, f.name) != f.default)
    return f"{name}({', '.join(f'{each}={getattr(problem, each)!r}' for each in chosen)})"
