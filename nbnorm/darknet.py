"""Darknet's batch norm layer of March 2017, with its two paths and their differences."""

from typing import Any, Literal, get_args

from . import kernels
from .cudnn.batch_norm.backend import CudnnBackend
from .devices import Device
from .functional import batch_norm, batch_norm_backward
from .kernels import checks
from .kernels.dispatch import check_size
from .kernels.dtypes import BYTE
from .kernels.errors import BackendError
from .kernels.tensor.array import Array
from .kernels.tensor.context import context_of
from .kernels.tensor.layout import ReductionView, TensorLayout, laid_out_alike, row_major
from .layer_arguments import float_dtype
from .results import Saved

__all__ = ["BatchNormLayer"]

Path = Literal["auto", "cudnn", "steps"]
EPS, MOMENTUM = 1e-5, 0.01
CUDNN = CudnnBackend("spatial")
BUFFERS = (
    *("scales", "biases", "scale_updates", "bias_updates", "rolling_mean", "rolling_variance"),
    *("mean", "variance", "mean_delta", "variance_delta"),
)

WRITTEN_BY_BACKWARD = ("bias_updates", "scale_updates", "mean_delta", "variance_delta")


class BatchNormLayer:
    """For a convolution's (batch, filters, height, width) or a connected layer's (batch, filters).

    Its buffers have Darknet's names, and are NumPy or CuPy arrays of one value per filter.

    Args:
        device: "cpu", "cuda" or "cuda:1".
        path: what training runs on: "steps", Darknet's kernels; "cudnn"; or "auto", which is cuDNN
            where it is present and takes the input. As in Darknet, the two give different results.
        dtype: of the buffers: float32, for inputs of up to 32 bits, or float64 for float64.

    Example:
        >>> import numpy as np
        >>> layer = BatchNormLayer(2)
        >>> output = layer.forward(np.float32([[1, 10], [3, 30]]))
        >>> layer.variance.tolist()
        [2.0, 200.0]
    """

    def __init__(
        self, filters: int, *, device: str = "cpu", path: Path = "auto", dtype: Any = "float32"
    ) -> None:
        self.filters = checks.integer(filters, "filters", 1)
        checks.one_of(path, "path", get_args(Path))
        self._dtype, where = float_dtype(dtype, ("float32", "float64")), Device(device)
        self._path = _available(path, where)

        def buffer(value: float = 0) -> Any:
            return where.full((self.filters,), value, self._dtype.numpy)

        self.scales, self.biases = buffer(1), buffer()
        self.scale_updates, self.bias_updates = buffer(), buffer()
        self.rolling_mean, self.rolling_variance = buffer(), buffer()
        self.mean, self.variance = buffer(), buffer()  # cuDNN leaves invstd in `variance`
        self.mean_delta, self.variance_delta = buffer(), buffer()
        self.x: Any = None  # a copy of the last training input
        self.x_norm: Any = None  # the same, normalized; cuDNN keeps none
        self.last_path: str | None = None  # that of the last training forward

    def forward(self, x: Any, train: bool = True) -> Any:
        """Returns the output, a new array. Inference always runs on Darknet's kernels."""
        source, view = checks.tensor(x, 1)
        if view.channels != self.filters:
            raise ValueError(
                f"x must have the layer's {self.filters} filters along axis 1, "
                f"got shape {source.layout.shape}"
            )
        if source.layout.dtype.acc.name != self._dtype.name:  # a copied layer has its own `Dtype`
            raise TypeError(
                f"x must suit the layer's {self._dtype.name} buffers, got "
                f"{source.layout.dtype.name}; that needs dtype='{source.layout.dtype.acc.name}'"
            )
        self._check_buffers(source, view)
        self._check_size(source, view, checks.flag(train, "train"))
        if not train:
            output = _copy(source, view.result).native
            kernels.normalize(output, self.rolling_mean, self.rolling_variance, eps=EPS)
            return self._scale_and_shift(output)
        checks.enough_values(source, view, 1, "ddof")
        kept = _copy(source, view.result)
        if self._path != "steps":
            try:
                return self._train_on_cudnn(kept)
            except BackendError:
                if self._path == "cudnn":
                    raise
        return self._train_on_steps(kept)

    def backward(self, delta: Any) -> Any:
        """Add to `scale_updates` and `bias_updates`, and return the input's delta, a new array.

        As in Darknet, it belongs to the last training forward, even after an inference.
        """
        if self.x is None:
            raise ValueError("backward needs the buffers of a forward with train=True, got none")
        x, view = checks.tensor(self.x, 1)
        incoming = checks.like(delta, "delta", x)
        self._check_buffers(x, view)
        if self.last_path == "cudnn":
            saved = Saved.from_statistics(self.x, self.scales, self.mean, self.variance)
            gradients = batch_norm_backward(delta, saved, backend=CUDNN)
            with context_of(x) as ctx, ctx.computing():
                self.scale_updates += ctx.wrap(checks.floats(gradients.dweight, "dweight"))
                self.bias_updates += ctx.wrap(checks.floats(gradients.dbias, "dbias"))
            return gradients.dx
        delta, mean, variance = _copy(incoming, x.layout, like=x).native, self.mean, self.variance
        # Any step may run out of memory, so they work on drafts of the buffers that they write.
        written = [checks.floats(getattr(self, name), name) for name in WRITTEN_BY_BACKWARD]
        drafts = [_copy(a, row_major(a.layout.shape, a.layout.dtype), like=x) for a in written]
        bias_updates, scale_updates, mean_delta, variance_delta = (a.native for a in drafts)
        kernels.backward_bias(bias_updates, delta)
        kernels.backward_scale(self.x_norm, delta, scale_updates)
        kernels.scale_bias(delta, self.scales)
        kernels.fast_mean_delta(delta, variance, eps=EPS, out=mean_delta)
        kernels.fast_variance_delta(self.x, delta, mean, variance, eps=EPS, out=variance_delta)
        kernels.normalize_delta(self.x, mean, variance, mean_delta, variance_delta, delta, eps=EPS)
        with context_of(x, written) as ctx:
            for buffer, draft in zip(written, drafts, strict=True):
                ctx.copy(buffer, draft)
            ctx.temporaries += drafts  # a captured graph goes on using them
        return delta

    def _train_on_steps(self, x: Array) -> Any:
        mean = kernels.fast_mean(x.native)
        variance = kernels.fast_variance(x.native, mean)
        x_norm = _copy(x, x.layout)
        kernels.normalize(x_norm.native, mean, variance, eps=EPS)
        output = self._scale_and_shift(_copy(x_norm, x.layout).native)
        with context_of(x) as ctx, ctx.computing():
            # These are the last to need memory, so they come before any buffer is written.
            shares = [MOMENTUM * ctx.wrap(checks.floats(a, "batch")) for a in (mean, variance)]
            self._keep("steps", x, x_norm.native, mean, variance)
            if x.layout.size:
                rolling = self.rolling_mean, self.rolling_variance
                for buffer, share in zip(rolling, shares, strict=True):
                    buffer *= 1 - MOMENTUM
                    buffer += share
        return output

    def _train_on_cudnn(self, x: Array) -> Any:
        output, saved = batch_norm(
            x.native,
            self.scales,
            self.biases,
            running_mean=self.rolling_mean,
            running_var=self.rolling_variance,
            momentum=MOMENTUM,
            eps=EPS,
            backend=CUDNN,
        )
        self._keep("cudnn", x, None, saved.mean, saved.invstd)
        return output

    def _scale_and_shift(self, output: Any) -> Any:
        kernels.scale_bias(output, self.scales)
        kernels.add_bias(output, self.biases)
        return output

    def _keep(self, path: str, x: Array, x_norm: Any, mean: Any, variance: Any) -> None:
        with context_of(x) as ctx, ctx.computing():
            self.mean[...] = ctx.wrap(checks.floats(mean, "mean"))
            self.variance[...] = ctx.wrap(checks.floats(variance, "variance"))
        self.last_path, self.x, self.x_norm = path, x.native, x_norm

    def _check_size(self, x: Array, view: ReductionView, train: bool) -> None:
        """Before x is copied."""
        if train and self._path == "cudnn":
            CUDNN.admit(view, train)
        else:
            check_size(x.device, view, train)

    def _check_buffers(self, x: Array, view: ReductionView) -> None:
        """The caller may have replaced one, and a later step must not be the first to notice."""
        arrays = {name: checks.per_channel(getattr(self, name), name, x, view) for name in BUFFERS}
        for name, array in arrays.items():
            if array.library == "torch" or array.layout.shape != (self.filters,):
                raise ValueError(
                    f"{name} must be a NumPy or CuPy array of shape ({self.filters},), got a "
                    f"{array.library} one of shape {array.layout.shape}"
                )
        read = {name: arrays.pop(name) for name in ("scales", "biases")}
        checks.outputs({**arrays}, {**read})


def _available(path: Path, device: Device) -> Path:
    if path != "steps":
        try:
            CUDNN.accept(device.ordinal)
            CUDNN.require()
        except BackendError as error:
            if path == "auto":
                return "steps"
            why = "it needs device='cuda'" if str(device) == "cpu" else error
            raise BackendError(f"path='cudnn' cannot run: {why}") from error
    return path


def _copy(source: Array, layout: TensorLayout, like: Array | None = None) -> Array:
    """A new array of a dense layout, of the library of `like` or else of `source`."""
    with context_of(like or source, (source,)) as ctx:
        copy = ctx.empty(layout)
        if layout.size and laid_out_alike(source.layout, layout):  # then it is a plain memcpy
            as_bytes = row_major((layout.span[1],), BYTE)
            ctx.copy(copy.seen_as(as_bytes), source.seen_as(as_bytes))
        elif layout.size:
            ctx.copy(copy, source)
    return copy
