"""torch's norm layers, with our forward and no state of their own."""

import warnings
from functools import partial
from typing import Any

from torch import Tensor, float32, nn, ones_like, promote_types, zeros_like
from torch.compiler import is_compiling
from torch.fx import Proxy

from ..spec import NormSpec, Operands, Ranks
from ._private import BUFFERS, BatchNormBase, check_rank, is_exporting, registered
from .copies import blank_layer
from .eligibility import PATCHED
from .functional import by_torch, ours_or_torchs
from .ops.autograd import normalize
from .ops.library import NORM, SAVED_SUM
from .ops.schema import pack
from .patches import batch_norm_is_stock, group_norm_is_stock, instance_norm_layer_is_stock
from .subclasses import Interception


class StandIn(nn.Module):  # type: ignore[misc]
    """What all our layers share. It goes before a class of torch's among the bases.

    A layer has two methods. `_on_our_kernels(x, residual, activation, slope)` gives y, or
    the reason why the call is one for torch. `_on_torchs_kernels(x)` then makes that call.
    """

    NORM_NAME: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tensor and not kwargs:  # the same, but faster
            return super().__call__(args[0])
        # torch.fx keeps only torch's own layers whole. Traced through, this one would have its
        # mode fixed and its hooks run twice.
        x = args[0] if args else kwargs.get("input")
        if isinstance(x, Proxy):
            return _record_call(x.tracer, self, args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        ours, torchs = self._on_our_kernels, self._on_torchs_kernels
        return ours_or_torchs(self.NORM_NAME, input, ours, torchs, self._intercepted)

    def _torchs_forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def _intercepted(self, x: Tensor, mode: Interception, finish: Any = lambda y: y) -> Tensor:
        """For a tensor subclass. `finish` makes the calls that the mode is to fuse."""
        with mode:
            return finish(self._torchs_forward(x))

    def __prepare_scriptable__(self) -> nn.Module:
        return hand_back(self, "torch.jit.script")

    def __reduce__(self) -> tuple[Any, ...]:
        return blank_layer, (type(self),), self.__getstate__()


def hand_back(layer: nn.Module, tool: str) -> nn.Module:
    """Reverts the layer, for a tool that knows only the class which it had."""
    if type(layer) not in STOCK_CLASSES or isinstance(layer, nn.SyncBatchNorm):
        kind = type(layer).__name__
        raise RuntimeError(f"{tool} does not take nbnorm's {kind}; call nbnorm.torch.revert first")
    message = f"{tool} does not take nbnorm's layers, so they get back their own classes"
    warnings.warn(f"{message}, as after nbnorm.torch.revert", stacklevel=1)
    vars(layer).pop("keep_when_compiled", None)
    layer.__class__ = STOCK_CLASSES[type(layer)]
    return layer


def _record_call(tracer: Any, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    if any(kind.__name__ == "QuantizationTracer" for kind in type(tracer).__mro__):
        return hand_back(layer, "Quantization")(*args, **kwargs)

    def whole(*args: Any, **kwargs: Any) -> Any:
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), args, kwargs)

    return tracer.call_module(layer, whole, args, kwargs)  # where tracers note whose node it is


class OnOurKernels(StandIn, BatchNormBase):  # type: ignore[misc]
    """Batch norm of any rank."""

    NORM_NAME = "batch"

    keep_when_compiled = False
    """Under `torch.compile`, run our kernels as a custom operator rather than step aside."""

    def _on_our_kernels(
        self, x: Tensor, residual: Any = None, activation: Any = None, slope: float = 0.0
    ) -> Tensor | str:
        if not (batch_norm_is_stock() and check_rank(self, x)):
            return PATCHED
        return normalize(*self._records(x, residual, activation, slope))

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        if is_compiling() and batch_norm_is_stock() and check_rank(self, x):
            return self._compiled_forward(x)
        operands = Operands(x, self.weight, self.bias)
        return by_torch(self.NORM_NAME, operands, partial(self._torchs_forward, x))

    def _records(
        self, x: Tensor, residual: Any = None, activation: Any = None, slope: float = 0.0
    ) -> tuple[NormSpec, Operands]:
        """The call that torch's forward would make, with None for a buffer that it does not use."""
        # A subclass may hide the registered tensors behind properties.
        if not (tensors := not is_compiling() and type(self) in STOCK_CLASSES and registered(self)):
            tensors = self.weight, self.bias, *[getattr(self, name, None) for name in BUFFERS]
        weight, bias, mean, var, counter = tensors
        training, momentum = self.training, self.momentum
        if not training:
            counter, training = None, mean is None and var is None
        elif not self.track_running_stats:
            mean = var = counter = None
        if momentum is None and counter is None:
            momentum = 0.0
        spec = NormSpec("batch", training, momentum, self.eps, activation, slope)
        return spec, Operands(x, weight, bias, mean, var, residual, num_batches_tracked=counter)

    def _compiled_forward(self, x: Tensor, ranks: Ranks | None = None) -> Tensor:
        """Unlike torch's forward, a cumulative average does not read the counter back."""
        spec, operands = self._records(x)
        weight, bias, counter = operands.weight, operands.bias, operands.num_batches_tracked
        mean, var, momentum = operands.running_mean, operands.running_var, spec.momentum
        kept = ranks or (self.keep_when_compiled and not is_exporting() and x.numel())
        updates = spec.training and mean is not None and var is not None
        if not (kept or (updates and momentum is None)):
            return self._torchs_forward(x)
        batch = [mean, var]
        # With a momentum of 1 these become the batch's, so the layer's can be any. If all the ranks
        # have too few values, they stay as they are.
        if updates and not ranks:
            real = promote_types(x.dtype, float32) if kept else mean.dtype
            batch = [zeros_like(mean, dtype=real), ones_like(var, dtype=real)]
        if kept:
            spec = NormSpec("batch", spec.training, 1.0, self.eps, ranks=ranks)
            y, *batch, _ = NORM(*pack(spec, Operands(x, weight, bias, *batch)))
        else:
            y = nn.functional.batch_norm(x, *batch, weight, bias, True, 1.0, self.eps)
        if counter is not None:
            _add_to(counter, ones_like(counter))
        if updates and (ranks or x.numel()):
            for running, new in zip((mean, var), batch, strict=True):
                gap = new - running
                _add_to(running, gap / counter if momentum is None else gap * momentum)
        return y


def _add_to(buffer: Tensor, step: Tensor) -> None:
    # An exported program must run without our operators.
    buffer.copy_(buffer + step if is_exporting() else SAVED_SUM(buffer, step))


class BatchNorm1d(OnOurKernels, nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` on nbnorm's kernels."""


class BatchNorm2d(OnOurKernels, nn.BatchNorm2d):  # type: ignore[misc]
    """`torch.nn.BatchNorm2d` on nbnorm's kernels."""


class BatchNorm3d(OnOurKernels, nn.BatchNorm3d):  # type: ignore[misc]
    """`torch.nn.BatchNorm3d` on nbnorm's kernels."""


class GroupNorm(StandIn, nn.GroupNorm):  # type: ignore[misc]
    """`torch.nn.GroupNorm` on nbnorm's kernels. The result has x's dtype and layout."""

    NORM_NAME = "group"

    def _on_our_kernels(
        self, x: Tensor, residual: Any = None, activation: Any = None, slope: float = 0.0
    ) -> Tensor | str:
        if not group_norm_is_stock():
            return PATCHED
        return normalize(
            NormSpec("group", True, 0.0, self.eps, activation, slope, self.num_groups),
            Operands(x, self.weight, self.bias, None, None, residual),
        )

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        run, operands = partial(self._torchs_forward, x), Operands(x, self.weight, self.bias)
        return by_torch(self.NORM_NAME, operands, run) if group_norm_is_stock() else run()


class InstanceNorm(StandIn):
    """Instance norm of x with `RANK` axes. With one fewer, x is a single sample."""

    NORM_NAME = "instance"
    RANK: int

    def _on_our_kernels(
        self, x: Tensor, residual: Any = None, activation: Any = None, slope: float = 0.0
    ) -> Tensor | str:
        batch = self._as_a_batch(x)
        if batch is None or (batch is not x and residual is not None):
            return f"its input has an unexpected shape, or {PATCHED}"
        training = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        y = normalize(
            NormSpec("instance", training, momentum, self.eps, activation, slope),
            Operands(batch, self.weight, self.bias, self.running_mean, self.running_var, residual),
        )
        return y if batch is x or isinstance(y, str) else y.squeeze(0)

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        if (batch := self._as_a_batch(x)) is None:
            return self._torchs_forward(x)

        def run() -> Tensor:
            y = self._torchs_forward(x)
            return y if batch is x else y.unsqueeze(0)

        operands = Operands(batch, self.weight, self.bias, self.running_mean)
        y = by_torch(self.NORM_NAME, operands, run)
        return y if batch is x else y.squeeze(0)

    def _as_a_batch(self, x: Any) -> Tensor | None:
        """None if torch's code is patched, or refuses or warns of this input."""
        if not (instance_norm_layer_is_stock(self) and isinstance(x, Tensor)) or x.is_nested:
            return None
        batch = x.unsqueeze(0) if x.ndim == self.RANK - 1 else x
        return batch if batch.ndim == self.RANK and batch.shape[1] == self.num_features else None


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):  # type: ignore[misc]
    """`torch.nn.InstanceNorm1d` on nbnorm's kernels. The result has x's layout."""

    RANK = 3


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):  # type: ignore[misc]
    """`torch.nn.InstanceNorm2d` on nbnorm's kernels. The result has x's layout."""

    RANK = 4


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):  # type: ignore[misc]
    """`torch.nn.InstanceNorm3d` on nbnorm's kernels. The result has x's layout."""

    RANK = 5


STOCK_CLASSES: dict[type, type] = {
    BatchNorm1d: nn.BatchNorm1d,
    BatchNorm2d: nn.BatchNorm2d,
    BatchNorm3d: nn.BatchNorm3d,
    GroupNorm: nn.GroupNorm,
    InstanceNorm1d: nn.InstanceNorm1d,
    InstanceNorm2d: nn.InstanceNorm2d,
    InstanceNorm3d: nn.InstanceNorm3d,
}
