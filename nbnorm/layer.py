"""`batch_norm` with its parameters and running statistics kept in one object."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from .calls import COUNTER
from .conventions import Convention, convention_of
from .devices import Device, host_copy
from .functional import batch_norm, batch_norm_backward
from .kernels import checks
from .layer_arguments import channel_shape, float_dtype
from .results import Gradients, Saved

STATE = ("weight", "bias", "running_mean", "running_var", COUNTER)
PER_CALL = ("residual", "out")
KEYWORDS = tuple(
    name
    for name in inspect.signature(batch_norm).parameters
    if name not in ("x", "training", *STATE)
)


class BatchNorm:
    """A layer without autograd. `weight`, `bias` and the running statistics are plain arrays.

    Args:
        num_features: the number of channels, or the shape of several channel axes.
        device: "cpu" for NumPy arrays; "cuda" or "cuda:1" for CuPy arrays.
        convention: whose defaults to take: "pytorch", "darknet", "theano", "chainer", "onnx", or
            a `Convention` of your own.
        affine: have a weight and a bias.
        track_running_stats: without them, evaluation also uses the batch's statistics.
        dtype: of the parameters and running statistics. x may have another.
        options: `batch_norm`'s keywords, such as eps, momentum, channel_axis and backend. The
            channel axes are by default those from 1 on that `num_features` spans.

    Example:
        >>> import numpy as np
        >>> layer = BatchNorm(2, momentum=0.5)
        >>> y, saved = layer.forward(np.float32([[1, 10], [3, 30]]))
        >>> layer.running_mean.tolist()
        [1.0, 10.0]
    """

    def __init__(
        self,
        num_features: int | tuple[int, ...],
        *,
        device: str = "cpu",
        convention: str | Convention = "pytorch",
        affine: bool = True,
        track_running_stats: bool = True,
        dtype: Any = "float32",
        **options: Any,
    ) -> None:
        self.shape = channel_shape(num_features, "num_features")
        self.convention = convention_of(convention)
        _require_known(options, [name for name in KEYWORDS if name not in PER_CALL])
        self.options: dict[str, Any] = {
            "eps": self.convention.eps,
            "momentum": self.convention.momentum,
            "ddof": self.convention.ddof,
            "running_ddof": self.convention.running_ddof,
            "channel_axis": 1 if len(self.shape) == 1 else tuple(range(1, 1 + len(self.shape))),
            **options,
        }
        checks.finite(self.options["eps"], "eps", self.convention.least_eps)
        variance = checks.finite(self.convention.initial_variance, "initial_variance", 0)
        # A call on no data checks the other values now, rather than at the first forward.
        rehearsal: dict[str, Any] = {**self.options, "channel_axis": 1, "backend": "auto"}
        batch_norm(np.empty((0, 1)), **rehearsal)
        affine = checks.flag(affine, "affine")
        tracks = checks.flag(track_running_stats, "track_running_stats")
        kind, self._device = float_dtype(dtype).numpy, Device(device)
        full = self._device.full
        self.weight: Any = full(self.shape, 1, kind) if affine else None
        self.bias: Any = full(self.shape, 0, kind) if affine else None
        self.running_mean: Any = full(self.shape, 0, kind) if tracks else None
        self.running_var: Any = full(self.shape, variance, kind) if tracks else None
        self.num_batches_tracked: Any = full((), 0, np.int64) if tracks else None
        self.training = True

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        features = self.shape[0] if len(self.shape) == 1 else self.shape
        return f"BatchNorm({features}, device='{self._device}'{options})"

    def forward(self, x: Any, **options: Any) -> tuple[Any, Saved]:
        """Returns y and a `Saved`. `options` are `batch_norm`'s keywords, for this call alone."""
        _require_known(options, KEYWORDS)
        options = self.options | options
        checks.finite(options["eps"], "eps", self.convention.least_eps)
        array, view = checks.tensor(x, options["channel_axis"])
        if self.shape not in (view.channel_shape, (math.prod(view.channel_shape),)):
            raise ValueError(
                f"x must have the layer's {self.shape} channels along channel_axis="
                f"{options['channel_axis']}, got shape {array.layout.shape}"
            )
        training = self.training or self.running_mean is None
        return batch_norm(x, **self._state(), training=training, **options)

    def backward(self, dy: Any, saved: Saved, **options: Any) -> Gradients:
        """`batch_norm_backward`: it follows the forward's mode, and accumulates nothing."""
        return batch_norm_backward(dy, saved, **options)

    def train(self, mode: bool = True) -> Self:
        self.training = checks.flag(mode, "mode")
        return self

    def eval(self) -> Self:
        return self.train(False)

    def reset_running_stats(self) -> None:
        variance = self.convention.initial_variance
        self._fill({"running_mean": 0, "running_var": variance, COUNTER: 0})

    def reset_parameters(self) -> None:
        """Reset everything, the running statistics included."""
        self.reset_running_stats()
        self._fill({"weight": 1, "bias": 0})

    def state_dict(self, prefix: str = "") -> dict[str, Any]:
        """NumPy copies, on the host, under PyTorch's keys."""
        return {prefix + name: host_copy(array) for name, array in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Copy NumPy, CuPy or torch arrays into the layer's own: all, or on an error none.

        Keys that do not start with `prefix` are ignored. An absent counter is taken as 0.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a mapping, got {type(state).__name__}")
        own = self._state()
        given = {str(key).removeprefix(prefix) for key in state if str(key).startswith(prefix)}
        faults = {"missing": own.keys() - given - {COUNTER}, "unexpected": given - own.keys()}
        if any(faults.values()):
            found = (f"{kind} {sorted(prefix + n for n in faults[kind])}" for kind in faults)
            raise ValueError(f"state must have the layer's keys, got {' and '.join(found)}")
        values = {
            name: _fitted(state[prefix + name] if name in given else 0, prefix + name, array)
            for name, array in own.items()
        }
        for name, value in values.items():
            self._device.write(own[name], value)

    def _state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STATE if getattr(self, name) is not None}

    def _fill(self, values: dict[str, float]) -> None:
        for name, array in self._state().items():
            if name in values:
                self._device.write(array, np.full(array.shape, values[name]))


def _require_known(options: dict[str, Any], known: list[str] | tuple[str, ...]) -> None:
    for name in options:
        if name not in known:
            raise TypeError(f"an option here must be one of {', '.join(known)}, got {name!r}")


def _fitted(value: Any, key: str, target: Any) -> Any:
    """`value` on the host, in the shape and dtype of `target`."""
    array, counts = host_copy(value), target.dtype == np.int64
    if array.dtype.kind not in ("iu" if counts else "fiu"):
        expected = "an integer" if counts else "real numbers"
        raise TypeError(f"state[{key!r}] must hold {expected}, got {array.dtype}")
    if array.squeeze().shape != tuple(length for length in target.shape if length != 1):
        raise ValueError(f"state[{key!r}] must have shape {target.shape}, got {array.shape}")
    with np.errstate(over="ignore"):
        fitted = array.astype(target.dtype)
    if counts and fitted < 0:
        raise ValueError(f"state[{key!r}] must be at least 0, got {fitted}")
    if (lost := np.isfinite(array) & ~np.isfinite(fitted)).any():
        raise ValueError(f"state[{key!r}] must fit in {target.dtype}, got {array[lost][0]}")
    return fitted.reshape(target.shape)
