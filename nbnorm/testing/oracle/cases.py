"""One forward and backward: its inputs, a back end's results, and how far off those are."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ...backends import Choice
from ...functional import (
    batch_norm,
    batch_norm_backward,
    batch_norm_depthwise,
    batch_norm_depthwise_backward,
    group_norm,
    instance_norm,
)
from ...results import Gradients, Saved
from .. import reference
from ..arrays.transfer import stored_like, to_device, to_host
from .convolution import convolution_bounds
from .tolerances import (
    TOLERANCE,
    ErrorBound,
    backward_bounds,
    excuse_nan_past_the_range,
    forward_bounds,
    y_scale,
)

Results = dict[str, Any]  # NumPy arrays, by the names that `Case.bars` uses
RUNNING_STATE = ("running_mean", "running_var", "num_batches_tracked")
BEFORE_A_CONVOLUTION = {
    *("weight", "bias", "running_mean", "running_var", "momentum", "eps", "activation", "backend")
}


@dataclass(frozen=True)
class Case:
    """NumPy arrays, which running the case leaves as they are."""

    x: Any
    dy: Any
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # more of `batch_norm`'s keywords
    residual: Any = None
    num_batches_tracked: Any = None  # for momentum=None
    num_groups: int | None = None  # statistics for each sample and group, not for the batch
    backward_ddof: int | None = None
    filters: Any = None  # of a depthwise convolution that follows; dy is then its result's
    stride: int = 1

    @classmethod
    def around(
        cls,
        x: Any,
        seed: int = 0,
        residual: bool = False,
        num_groups: int | None = None,
        depthwise: tuple[int, int] | None = None,
        **options: Any,
    ) -> Case:
        """x, with random values for all the other arrays, and for a residual if asked.

        `depthwise` is the filter size and the stride of a convolution to follow.
        """
        random = np.random.default_rng(seed)
        shape = [x.shape[axis] for axis in np.atleast_1d(options.get("channel_axis", 1))]
        real = np.float64 if x.dtype == np.float64 else np.float32
        dy = np.empty_like(x)
        dy[...] = random.standard_normal(x.shape, real)
        weight, bias, mean = (random.standard_normal(shape, real) for _ in range(3))
        variance, added = random.random(shape, real) + 0.5, None
        if residual:
            added = np.empty_like(x)
            added[...] = random.standard_normal(x.shape, real)
        case = cls(x, dy, weight, bias, mean, variance, options, added, num_groups=num_groups)
        if num_groups not in (None, shape[0]):  # only instance norm has running statistics too
            case = replace(case, running_mean=None, running_var=None)
        return (case.with_convolution(*depthwise) if depthwise else case).off_the_kink()

    def with_convolution(self, size: int, stride: int, dtype: Any = None, seed: int = 0) -> Case:
        """With random filters, of x's dtype by default, and with as much of dy as y then needs."""
        filters = np.random.default_rng(seed).standard_normal((self.x.shape[1], 1, size, size))
        filters = (filters / size).astype(dtype or self.x.dtype)
        dy = self.dy[:, :, ::stride, ::stride].copy("K")
        return replace(self, dy=dy, filters=filters, stride=stride)

    @property
    def convolution(self) -> reference.Depthwise | None:
        if self.filters is None:
            return None
        filters = np.asarray(self.filters, np.float64).swapaxes(0, 1)
        return reference.Depthwise(filters, self.stride, self.x.shape)

    def off_the_kink(self) -> Case:
        """With dy = 0 where rounding may take either side of a kink, so that both are right."""
        activation = self.options.get("activation")
        if activation not in reference.KINKS or self.x.size == 0:
            return self
        exact = self.forward()
        arithmetic = "float64" if self.x.dtype == np.float64 else "float32"
        distance = reference.distance_to_a_kink(exact.z, activation)
        near = (distance <= TOLERANCE[arithmetic] * y_scale(exact)).reshape(self.x.shape)
        if np.isnan(self.x).any():  # what it spoils is on neither side
            near |= np.isnan(distance).reshape(self.x.shape)
        if follows := self.convolution:
            near = follows.of_ones().convolve(near) > 0
        broadcast = tuple(axis for axis, stride in enumerate(self.dy.strides) if stride == 0)
        dy = np.where(near.any(broadcast, keepdims=True), np.zeros_like(self.dy), self.dy)
        return replace(self, dy=stored_like(self.dy, dy))

    def channels(self, part: slice) -> Case:
        """The case for some channels, which lie on axis 1 and make up whole groups."""
        arrays = channels_of(vars(self), part)
        groups = self.num_groups and arrays["x"].shape[1] // self.group_size
        return replace(self, **arrays, num_groups=groups)

    @property
    def group_size(self) -> int:
        return self.x.shape[1] // self.num_groups if self.num_groups else 1

    def forward(self) -> reference.Reference:
        more = {name: getattr(self, name) for name in (*RUNNING_STATE, "residual", "num_groups")}
        return reference.forward(self.x, self.weight, self.bias, **more, **self.options)

    def bars(self, exact: reference.Reference | None = None) -> dict[str, ErrorBound]:
        """The strict tolerance of each result; of the forward's alone if there is no dy."""
        exact, dtype = exact or self.forward(), self.x.dtype.name
        if follows := self.convolution:
            bounds = convolution_bounds(exact, follows, self.dy)
        else:
            bounds = forward_bounds(exact, dtype)
            if self.dy is not None:
                gradients = reference.backward(self.dy, exact, self.backward_ddof)
                bounds |= backward_bounds(gradients, exact, self.dy, dtype)
            bounds = excuse_nan_past_the_range(bounds, exact, dtype)
        absent = {"dweight": self.weight is None, "dbias": self.bias is None}
        return {name: bound for name, bound in bounds.items() if not absent.get(name)}

    def call(self, x: Any, *arrays: Any, filters: Any = None, **keywords: Any) -> tuple[Any, Saved]:
        """Our norm of the case's kind, with its options, on these arrays."""
        keywords |= self.options
        if filters is not None:
            keywords = {name: keywords[name] for name in BEFORE_A_CONVOLUTION & keywords.keys()}
            return batch_norm_depthwise(x, filters, *arrays, stride=self.stride, **keywords)
        if self.num_groups is None:
            return batch_norm(x, *arrays, **keywords)
        if keywords.pop("ddof", 0) != 0 or keywords.pop("running_ddof", 1) != 1:
            raise ValueError("ddof and running_ddof must have their defaults, but in batch norm")
        keywords = {name: value for name, value in keywords.items() if value is not None}
        if self.running_mean is not None:
            return instance_norm(x, *arrays, **keywords)
        for name in ("training", "momentum"):
            keywords.pop(name, None)
        return group_norm(x, self.num_groups, *arrays, **keywords)

    def backward(self, dy: Any, saved: Saved, out: Any = None, **keywords: Any) -> Gradients:
        """That of `call`. After a convolution there is no `out`."""
        if self.filters is not None:
            return batch_norm_depthwise_backward(dy, saved, **keywords)
        return batch_norm_backward(dy, saved, out=out, **keywords)

    def run(self, backend: Choice, on_host: bool, backward: Choice | None = None) -> Results:
        def move(array: Any, written: bool = False) -> Any:
            if array is None:
                return None
            return to_device(array) if not on_host else array.copy() if written else array

        running = {name: move(getattr(self, name), True) for name in RUNNING_STATE}
        x, weight, bias = move(self.x), move(self.weight), move(self.bias)
        more = {"residual": move(self.residual), "filters": move(self.filters)}
        y, saved = self.call(x, weight, bias, **running, **more, backend=backend)
        gradients = self.backward(move(self.dy), saved, backend=backward)
        results = {"y": y, "mean": saved.mean, "invstd": saved.invstd, **running}
        results |= {entry.name: getattr(gradients, entry.name) for entry in fields(gradients)}
        return {name: to_host(array) for name, array in results.items() if array is not None}


def channels_of(arrays: dict[str, Any], part: slice, group_size: int = 1) -> dict[str, Any]:
    """Views of the tensors, whose channels are on axis 1, and of the flat per-channel arrays."""
    of_groups = dict.fromkeys(
        ("mean", "invstd"), slice(part.start // group_size, part.stop // group_size)
    )
    return {
        name: array[part]
        if array.ndim == 1 or name.endswith("filters")
        else array[:, of_groups.get(name, part)]
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and name != "num_batches_tracked"
    }
