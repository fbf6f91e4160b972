"""A problem is a short recipe for a case. Its repr is all that is needed to make it again."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from math import prod
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from ..kernels.dtypes import FLOATS
from ..kernels.gpu import policy
from .cases import Case
from .reference import CLAMPED, SMOOTH
from .transfer import channels_last, stored_like

View = Literal["dense", "unaligned", "sliced", "reversed"]
CompanionView = Literal["like_x", "dense", "other_layout", "broadcast"]
Out = Literal["new", "given", "in_place"]
Outlier = Literal["first", "last", "anywhere"]

LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "channels_first": np.ascontiguousarray,
    "channels_last": channels_last,
    "transposed": np.asfortranarray,
}
OUTLIER_SPREADS = 1e4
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
    teams: int | None = None  # groups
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
    momentum: float = 0.1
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

    def __repr__(self) -> str:
        chosen = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Problem({', '.join(f'{name}={getattr(self, name)!r}' for name in chosen)})"

    @property
    def channel_axes(self) -> tuple[int, ...]:
        axes = np.atleast_1d(self.channel_axis)
        return tuple(sorted(int(axis) % len(self.shape) for axis in axes))

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        kept = self.channel_axes
        return tuple(axis for axis in range(len(self.shape)) if axis not in kept)

    @property
    def count(self) -> int:
        """Values in a channel."""
        return prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def is_fused(self) -> bool:
        return self.activation is not None or self.residual

    @property
    def lacks(self) -> str | None:
        """What it would need to be valid."""
        if self.residual and self.activation in (*SMOOTH, *CLAMPED):
            return f"no residual with {self.activation}"
        if not self.training:
            return None if self.running else "running statistics"
        enough = self.count > max(self.ddof, self.running_ddof, 1)
        return None if enough else "more than one value per channel"

    @property
    def is_valid(self) -> bool:
        return self.lacks is None

    def case(self) -> Case:
        """The arrays, as NumPy's."""
        random = np.random.default_rng([self.seed, *self.shape])
        values = self._activations(random)
        dy = (random.standard_normal(self.shape) + self.dy_offset) * self.dy_scale
        dy = dy.astype(values.dtype)
        options = {name: getattr(self, name) for name in OPTIONS}
        x = _stored(values, self.layout, self.view)
        arrays = self._parameters(values, random)
        if self.residual:
            residual = random.standard_normal(self.shape).astype(values.dtype)
            arrays["residual"] = self._beside_x(residual, self.residual_view)
        return Case(x, self._beside_x(dy, self.dy_view), **arrays, options=options).off_the_kink()

    def _activations(self, random: np.random.Generator) -> Any:
        kept = [self.shape[axis] for axis in self.channel_axes]
        channels = prod(kept)
        x = random.standard_normal((channels, self.count))
        x *= random.uniform(0.5, 2, (channels, 1))
        if self.outlier:
            anywhere = random.integers(self.count, size=channels)
            places: dict[str, Any] = {"first": 0, "last": -1, "anywhere": anywhere}
            x[np.arange(channels), places[self.outlier]] = OUTLIER_SPREADS
        if self.constant:
            x[::3] = 0
        signs = random.choice([-1, 1], (channels, 1))
        x += random.standard_normal((channels, 1))
        x += self.offset * signs * random.uniform(0.5, 1, (channels, 1))
        dtype = FLOATS[self.dtype].numpy
        room = float(ml_dtypes.finfo(dtype).max) / 8  # a shifted copy must be finite too
        x *= min(self.scale, room / max(float(np.abs(x).max()), 1))
        x = x.astype(dtype).reshape(*kept, *(self.shape[axis] for axis in self.reduced_axes))
        return np.moveaxis(x, range(len(kept)), self.channel_axes)

    def _parameters(self, x: Any, random: np.random.Generator) -> dict[str, Any]:
        """Running statistics are near the batch's own, as those of a trained layer are."""
        wide, real = x.astype(np.float64), FLOATS[self.dtype].acc
        mean, variance = wide.mean(self.reduced_axes), wide.var(self.reduced_axes)
        variance = (variance + self.scale**2) * random.uniform(0.5, 2, mean.shape)
        weight, bias, drift = random.standard_normal((3, *mean.shape))
        dtype = FLOATS[self.parameter_dtype or real.name].numpy
        arrays = {}
        if self.weight:
            arrays["weight"] = weight.astype(dtype)
        if self.bias:
            arrays["bias"] = bias.astype(dtype)
        if self.running:
            arrays["running_mean"] = (mean + drift * np.sqrt(variance)).astype(real.numpy, "C")
            arrays["running_var"] = variance.astype(real.numpy, "C")
        return arrays

    def _beside_x(self, values: Any, view: CompanionView) -> Any:
        if view == "broadcast":
            return np.broadcast_to(values[:1], values.shape)
        if view == "other_layout":
            other = "channels_last" if self.layout == "channels_first" else "channels_first"
            return _stored(values, other, "dense")
        return _stored(values, self.layout, self.view if view == "like_x" else "dense")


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
