"""`torch.nn.SyncBatchNorm` on our kernels."""

import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..backends.sync import SyncBackend
from ..functional import batch_norm, batch_norm_backward
from ..kernels.tensor.array import as_array
from ..results import Saved
from ._private import BatchNormBase, check_rank, has_storage, is_zero_tensor, never_compiled
from .dispatch import in_memory
from .modules import OnOurKernels
from .stock import sync_batch_norm_is_stock


class _Unsynchronised(BatchNormBase):  # type: ignore[misc]
    """What `OnOurKernels` falls back to: torch's synchronised forward refuses CPU tensors."""

    def forward(self, input: Tensor) -> Tensor:
        return BatchNormBase.forward(self, input)


class SyncBatchNorm(OnOurKernels, _Unsynchronised, nn.SyncBatchNorm):  # type: ignore[misc]
    """`torch.nn.SyncBatchNorm` on nbnorm's kernels, for CUDA and CPU tensors."""

    def forward(self, input: Tensor) -> Tensor:
        # torch's forward words the error for an input with no channels.
        if not (sync_batch_norm_is_stock() and check_rank(self, input)) or input.size(1) == 0:
            return nn.SyncBatchNorm.forward(self, input)
        group = self._group_to_join()
        if group is None:
            return super().forward(input)
        # Nothing that can differ between ranks may lead to torch's code, whose collectives differ.
        if not (input.is_cuda or input.is_cpu):
            return nn.SyncBatchNorm.forward(self, input)
        return self._synchronised(input, group)

    def _group_to_join(self) -> Any:
        """None where the layer is a plain one."""
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        group = self.process_group or dist.group.WORLD
        return group if dist.get_world_size(group) > 1 else None

    @never_compiled
    def _synchronised(self, x: Tensor, group: Any) -> Tensor:
        options = {"momentum": self.momentum, "eps": self.eps}
        if self.track_running_stats:
            options["running_mean"], options["running_var"] = self.running_mean, self.running_var
            options["num_batches_tracked"] = self.num_batches_tracked
        x = _readable(x, "input")
        return NbnormSyncBatchNorm.apply(x, self.weight, self.bias, group, options)


class _Ranks(NamedTuple):
    """Gathering, unlike reducing, leaves the order of the merge to us."""

    group: weakref.ref[Any]  # a cached plan must not keep a destroyed group alive
    size: int

    def gather(self, everyone: Tensor, own: Tensor) -> None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed
        gather(everyone, own, group=self.group())


class NbnormSyncBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        group: Any,
        options: dict[str, Any],
    ) -> Tensor:
        backend = SyncBackend(_Ranks(weakref.ref(group), dist.get_world_size(group)))
        y, saved = batch_norm(x, weight, bias, **options, backend=backend)
        # Not `saved` itself: it would keep x alive behind the back of checkpointing.
        ctx.rest = saved._statistics, saved._settings, saved._reserve, None, backend
        ctx.group = group
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @never_compiled  # a compiled step may call backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        # Even if this rank's x needs no gradient: another's may.
        given = _readable(dy, "the gradient"), *ctx.saved_tensors
        return *_Gradients.apply(*given, ctx.rest), None, None


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """`once_differentiable` would pass the gradients off as constants whenever dy is one."""

    @staticmethod
    def forward(
        ctx: Any, dy: Tensor, x: Tensor, weight: Tensor | None, rest: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        gradients = batch_norm_backward(dy, Saved(as_array(x, "x"), *rest))
        return gradients.dx, gradients.dweight, gradients.dbias

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("SyncBatchNorm has no second derivative across ranks")


def _readable(tensor: Tensor, name: str) -> Tensor:
    """The same values where our kernels can read them."""
    if in_memory(tensor):
        return tensor
    kind = type(tensor)
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and has_storage(tensor):
        lazy = tensor.is_neg() or is_zero_tensor(tensor)
        plain = (tensor.clone() if lazy else tensor).as_subclass(Tensor)
        if in_memory(plain):
            return plain
    raise TypeError(
        f"{name} must be a strided tensor with memory of its own to be synchronised, got a "
        f"{kind.__name__} that is sparse, nested, wrapped, or being traced or mapped"
    )
