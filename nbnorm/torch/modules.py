"""torch's batch norm layers, with our forward and no state of their own."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import operators
from .autograd import normalize
from .dispatch import warn_of_refusal

_BUFFERS = "running_mean", "running_var", "num_batches_tracked"
_parameters_in, _buffers_in = itemgetter("weight", "bias"), itemgetter(*_BUFFERS)


class OnOurKernels(nn.modules.batchnorm._BatchNorm):  # type: ignore[misc]
    """Goes before a class of torch's among the bases."""

    keep_when_compiled = False
    """Under `torch.compile`, run our kernels as a custom operator rather than step aside."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.fx keeps only torch's own layers whole. Traced through, this one would have its
        # mode fixed and its hooks run twice.
        x = args[0] if args else kwargs.get("input")
        if isinstance(x, Proxy):
            return _record_call(x.tracer, self, args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._compiled_forward(input)
        try:
            y = self._on_our_kernels(input)
        except (TypeError, ValueError) as error:  # nothing is written yet; torch words the error
            refusal = str(error)
        else:
            return super().forward(input) if y is None else y
        y = super().forward(input)
        warn_of_refusal(refusal)
        return y

    def _on_our_kernels(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.0,
    ) -> Tensor | None:
        """None if the call is one for torch."""
        self._check_input_dim(x)
        weight, bias, *statistics = self._tensors()
        mean, var, counter, training, momentum = self._in_use(*statistics)
        tensors = x, weight, bias, mean, var, counter, residual
        return normalize(tensors, (training, momentum, self.eps, activation, negative_slope))

    def _tensors(self) -> tuple[Any, ...]:
        """The parameters and the buffers, if possible without the slow `Module.__getattr__`."""
        if type(self) in STOCK_CLASSES:  # a subclass may hide them behind properties
            try:
                return _parameters_in(self._parameters) + _buffers_in(self._buffers)
            except KeyError:  # pruning and sharding make plain attributes of them
                pass
        return self.weight, self.bias, *self._statistics()

    def _statistics(self) -> list[Any]:
        return [getattr(self, name, None) for name in _BUFFERS]

    def _in_use(self, mean: Any, var: Any, counter: Any) -> tuple[Any, Any, Any, bool, Any]:
        """These, or None where unused; whether to use the batch's statistics; the momentum."""
        if not self.training:
            counter = None
        elif not self.track_running_stats:
            mean = var = counter = None
        momentum = 0.0 if self.momentum is None and counter is None else self.momentum
        return mean, var, counter, self.training or (mean is None and var is None), momentum

    def _compiled_forward(self, x: Tensor) -> Tensor:
        """Unlike torch's forward, a cumulative average does not read the counter back."""
        self._check_input_dim(x)
        mean, var, counter, training, momentum = self._in_use(*self._statistics())
        # In torch 2.11, `is_exporting()` is true under torch.compile as well.
        if self.keep_when_compiled and not torch.compiler._is_exporting_flag and x.numel():
            frozen: tuple[Any, Any] = (None, None) if training else (mean, var)
            y, batch_mean, batch_var = operators.normalize(
                x, self.weight, self.bias, *frozen, self.eps
            )
        elif momentum is None and mean is not None and var is not None:
            batch_mean, batch_var = mean.clone(), var.clone()  # an empty batch leaves them so
            y = nn.functional.batch_norm(
                x, batch_mean, batch_var, self.weight, self.bias, True, 1.0, self.eps
            )
        else:
            return super().forward(x)
        if counter is not None:
            counter.add_(1)
        if training and mean is not None:
            for running, batch in (mean, batch_mean), (var, batch_var):
                gap = batch - running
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
