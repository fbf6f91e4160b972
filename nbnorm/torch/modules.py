"""torch's batch norm layers, with our forward and no state of their own."""

from typing import Any

from torch import Tensor, float32, nn, ones_like, promote_types, zeros_like
from torch.compiler import is_compiling
from torch.fx import Proxy

from ._private import BUFFERS, BatchNormBase, check_rank, is_exporting, registered_tensors
from .autograd import normalize
from .checkpoints import checkpointed, saving_like_ours
from .dispatch import torch_is_watching, warn_of_refusal
from .fused_operator import FUSED
from .operators import VERSIONED
from .stock import batch_norm_is_stock


class OnOurKernels(BatchNormBase):  # type: ignore[misc]
    """Goes before a class of torch's among the bases."""

    keep_when_compiled = False
    """Under `torch.compile`, run our kernels as a custom operator rather than step aside."""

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
        if torch_is_watching():
            other = self._compiled_forward if is_compiling() else self._on_torchs_kernels
            return other(input)
        try:
            y = self._on_our_kernels(input)
        except (TypeError, ValueError) as error:  # nothing is written yet; torch words the error
            refusal = str(error)
        else:
            return self._on_torchs_kernels(input) if y is None else y
        y = self._on_torchs_kernels(input)
        warn_of_refusal(refusal)
        return y

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        forward = super().forward
        if checkpointed(x):
            return saving_like_ours(lambda: forward(x), x, self.weight, self.bias)
        return forward(x)

    def _on_our_kernels(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.0,
    ) -> Tensor | None:
        """None if the call is one for torch. Call it only if not `torch_is_watching()`."""
        if not (batch_norm_is_stock() and check_rank(self, x)):
            return None
        # A subclass may hide the registered tensors behind properties.
        registered = type(self) in STOCK_CLASSES and registered_tensors(self)
        weight, bias, mean, var, counter = registered or self._tensors()
        mean, var, counter, training, momentum = self._in_use(mean, var, counter)
        tensors = x, weight, bias, mean, var, counter, residual
        return normalize(tensors, (training, momentum, self.eps, activation, negative_slope))

    def _tensors(self) -> tuple[Any, ...]:
        return self.weight, self.bias, *self._statistics()

    def _statistics(self) -> list[Any]:
        return [getattr(self, name, None) for name in BUFFERS]

    def _in_use(self, mean: Any, var: Any, counter: Any) -> tuple[Any, Any, Any, bool, Any]:
        """These, or None where unused; whether to use the batch's statistics; the momentum."""
        training, momentum = self.training, self.momentum
        if not training:
            counter = None
        elif not self.track_running_stats:
            mean = var = counter = None
        if momentum is None and counter is None:
            momentum = 0.0
        return mean, var, counter, training or (mean is None and var is None), momentum

    def _compiled_forward(self, x: Tensor) -> Tensor:
        """Unlike torch's forward, a cumulative average does not read the counter back."""
        if not (batch_norm_is_stock() and check_rank(self, x)):
            return super().forward(x)
        mean, var, counter, training, momentum = self._in_use(*self._statistics())
        kept = self.keep_when_compiled and not is_exporting() and x.numel()
        updates = training and mean is not None and var is not None
        if kept and not updates:
            y, _ = VERSIONED(x, self.weight, self.bias, mean, var, self.eps)
        elif kept:
            # With a momentum of 1 these become the batch's, and the layer's may be any number.
            real = promote_types(x.dtype, float32)
            batch = zeros_like(mean, dtype=real), ones_like(var, dtype=real)
            y = FUSED(x, self.weight, self.bias, *batch, None, None, 1.0, self.eps, None, 0.0)
        elif updates and momentum is None:
            batch = zeros_like(mean), ones_like(var)
            y = nn.functional.batch_norm(x, *batch, self.weight, self.bias, True, 1.0, self.eps)
        else:
            return super().forward(x)
        if counter is not None:
            counter.add_(1)
        if updates and x.numel():
            for running, new in zip((mean, var), batch, strict=True):
                gap = new - running
                running.add_(gap / counter if momentum is None else gap * momentum)
        return y


def _record_call(tracer: Any, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    def whole(*args: Any, **kwargs: Any) -> Any:
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), args, kwargs)

    return tracer.call_module(layer, whole, args, kwargs)  # where tracers note whose node it is


class BatchNorm1d(OnOurKernels, nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` on nbnorm's kernels."""


class BatchNorm2d(OnOurKernels, nn.BatchNorm2d):  # type: ignore[misc]
    """`torch.nn.BatchNorm2d` on nbnorm's kernels."""


class BatchNorm3d(OnOurKernels, nn.BatchNorm3d):  # type: ignore[misc]
    """`torch.nn.BatchNorm3d` on nbnorm's kernels."""


STOCK_CLASSES: dict[type, type] = {
    BatchNorm1d: nn.BatchNorm1d,
    BatchNorm2d: nn.BatchNorm2d,
    BatchNorm3d: nn.BatchNorm3d,
}
