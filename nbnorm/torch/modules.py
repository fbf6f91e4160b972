"""torch's norm layers, with our forward and no state of their own."""

from typing import Any

from torch import Tensor, float32, nn, ones_like, promote_types, zeros_like

from ._private import BUFFERS, BatchNormBase, check_rank, is_exporting, registered_tensors
from .autograd import normalize
from .checkpoints import checkpointed, saving_like_ours
from .fused_operator import FUSED
from .grouped import by_torch, our_group_norm, our_instance_norm
from .operators import VERSIONED
from .stand_in import StandIn
from .stock import batch_norm_is_stock, group_norm_is_stock, instance_norm_is_stock


class OnOurKernels(StandIn, BatchNormBase):  # type: ignore[misc]
    """Batch norm of any rank."""

    NORM = "batch"

    keep_when_compiled = False
    """Under `torch.compile`, run our kernels as a custom operator rather than step aside."""

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        forward = self._torchs_forward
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
            return self._torchs_forward(x)
        mean, var, counter, training, momentum = self._in_use(*self._statistics())
        kept = self.keep_when_compiled and not is_exporting() and x.numel()
        updates = training and mean is not None and var is not None
        if kept and mean is None and var is None:
            y = FUSED(x, self.weight, self.bias, *[None] * 4, 0.0, self.eps, None, None, 0.0)
        elif kept and not updates:
            y, _ = VERSIONED(x, self.weight, self.bias, mean, var, self.eps)
        elif kept:
            # With a momentum of 1 these become the batch's, and the layer's may be any number.
            real = promote_types(x.dtype, float32)
            batch = zeros_like(mean, dtype=real), ones_like(var, dtype=real)
            tensors = x, self.weight, self.bias, *batch, None, None
            y = FUSED(*tensors, 1.0, self.eps, None, None, 0.0)
        elif updates and momentum is None:
            batch = zeros_like(mean), ones_like(var)
            y = nn.functional.batch_norm(x, *batch, self.weight, self.bias, True, 1.0, self.eps)
        else:
            return self._torchs_forward(x)
        if counter is not None:
            counter.add_(1)
        if updates and x.numel():
            for running, new in zip((mean, var), batch, strict=True):
                gap = new - running
                running.add_(gap / counter if momentum is None else gap * momentum)
        return y


class BatchNorm1d(OnOurKernels, nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` on nbnorm's kernels."""


class BatchNorm2d(OnOurKernels, nn.BatchNorm2d):  # type: ignore[misc]
    """`torch.nn.BatchNorm2d` on nbnorm's kernels."""


class BatchNorm3d(OnOurKernels, nn.BatchNorm3d):  # type: ignore[misc]
    """`torch.nn.BatchNorm3d` on nbnorm's kernels."""


class GroupNorm(StandIn, nn.GroupNorm):  # type: ignore[misc]
    """`torch.nn.GroupNorm` on nbnorm's kernels. The result has x's dtype and layout."""

    NORM = "group"

    def _on_our_kernels(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.0,
    ) -> Tensor | None:
        if not group_norm_is_stock():
            return None
        epilogue = residual, activation, negative_slope
        return our_group_norm(x, self.num_groups, self.weight, self.bias, self.eps, epilogue)

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        if not group_norm_is_stock():
            return self._torchs_forward(x)
        return by_torch(lambda: self._torchs_forward(x), x, self.weight, self.bias)


class InstanceNorm(StandIn):
    """Instance norm of x with `RANK` axes. With one fewer, x is a single sample."""

    NORM = "instance"
    RANK: int

    def _on_our_kernels(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.0,
    ) -> Tensor | None:
        batch = self._as_a_batch(x)
        if batch is None or (batch is not x and residual is not None):
            return None
        state = self.weight, self.bias, self.running_mean, self.running_var
        momentum = 0.0 if self.momentum is None else self.momentum
        epilogue = residual, activation, negative_slope
        y = our_instance_norm(batch, state, self._uses_the_input(), momentum, self.eps, epilogue)
        return y if y is None or batch is x else y.squeeze(0)

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        if (batch := self._as_a_batch(x)) is None:
            return self._torchs_forward(x)

        def run() -> Tensor:
            y = self._torchs_forward(x)
            return y if batch is x else y.unsqueeze(0)

        y = by_torch(run, batch, self.weight, self.bias)
        return y if batch is x else y.squeeze(0)

    def _as_a_batch(self, x: Any) -> Tensor | None:
        """None if torch's code is patched, or refuses or warns of this input."""
        if not (instance_norm_is_stock(self) and isinstance(x, Tensor)) or x.is_nested:
            return None
        batch = x.unsqueeze(0) if x.ndim == self.RANK - 1 else x
        return batch if batch.ndim == self.RANK and batch.shape[1] == self.num_features else None

    def _uses_the_input(self) -> bool:
        return self.training or not self.track_running_stats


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
