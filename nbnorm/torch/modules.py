"""torch's batch norm layers, with our forward and no state of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .autograd import normalize
from .dispatch import served, warn_of_refusal


class OnOurKernels(nn.modules.batchnorm._BatchNorm):  # type: ignore[misc]
    """Goes before a class of torch's among the bases."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.fx keeps only torch's own layers whole. Traced through, this one would have its
        # mode fixed and its hooks run twice.
        x = args[0] if args else kwargs.get("input")
        if isinstance(x, Proxy):
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), args, kwargs)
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
        self, x: Tensor, residual: Tensor | None = None, **activation: Any
    ) -> Tensor | None:
        """None if the call is one for torch."""
        self._check_input_dim(x)
        weight, bias = self.weight, self.bias
        mean = var = counter = None
        if self.track_running_stats or not self.training:
            mean, var = self.running_mean, self.running_var
        if self.track_running_stats and self.training:
            counter = self.num_batches_tracked
        training = self.training or (mean is None and var is None)
        if not served(x, weight, bias, mean, var, training, self.eps):
            return None
        return normalize(
            x,
            weight,
            bias,
            residual,
            running_mean=mean,
            running_var=var,
            training=training,
            momentum=0.0 if self.momentum is None and counter is None else self.momentum,
            num_batches_tracked=counter,
            eps=self.eps,
            **activation,
        )

    def _compiled_forward(self, x: Tensor) -> Tensor:
        """torch's forward, except that a cumulative average does not read the counter back."""
        state = self.running_mean, self.running_var, self.num_batches_tracked
        averaging = self.momentum is None and self.training and self.track_running_stats
        if not averaging or any(tensor is None for tensor in state):
            return super().forward(x)
        self._check_input_dim(x)
        mean, var, counter = state
        batch_mean, batch_var = mean.clone(), var.clone()  # an empty batch leaves them as they are
        y = nn.functional.batch_norm(
            x, batch_mean, batch_var, self.weight, self.bias, True, 1.0, self.eps
        )
        counter.add_(1)
        mean.add_((batch_mean - mean) / counter)
        var.add_((batch_var - var) / counter)
        return y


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
