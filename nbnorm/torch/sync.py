"""`torch.nn.SyncBatchNorm` on our kernels."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch import distributed as dist

from ._private import BatchNormBase, check_rank, constant_when_compiled, never_compiled
from .eligibility import readable
from .modules import OnOurKernels
from .ops.autograd import attach
from .ops.launches import first_forward
from .patches import is_stock


class SyncBatchNorm(OnOurKernels, nn.SyncBatchNorm):  # type: ignore[misc]
    """`torch.nn.SyncBatchNorm` on nbnorm's kernels, for CUDA and CPU tensors."""

    def forward(self, input: Tensor) -> Tensor:
        # torch's forward words the error for an input with no channels.
        if not (_is_stock() and check_rank(self, input)) or input.size(1) == 0:
            return nn.SyncBatchNorm.forward(self, input)
        group = self._group_to_join()
        if group is None:
            return super().forward(input)
        # Nothing that can differ between ranks may lead to torch's code, whose collectives differ.
        if not (input.is_cuda or input.is_cpu):
            return nn.SyncBatchNorm.forward(self, input)
        return self._synchronised(input, group)

    def _torchs_forward(self, x: Tensor) -> Tensor:
        return BatchNormBase.forward(self, x)  # the synchronised one refuses CPU tensors

    def _group_to_join(self) -> Any:
        """None where the layer is a plain one."""
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        group = self.process_group or dist.group.WORLD
        return group if dist.get_world_size(group) > 1 else None

    @never_compiled
    def _synchronised(self, x: Tensor, group: Any) -> Tensor:
        ranks = _Ranks(weakref.ref(group), dist.get_world_size(group))
        spec, operands = self._records(x := readable(x, "input"))
        results = first_forward(spec._replace(ranks=ranks), operands)
        y = attach(x, operands.weight, operands.bias, None, results)
        if y.grad_fn:
            y.grad_fn.group = group  # the backward needs it too
        return y


@constant_when_compiled
def _is_stock() -> bool:
    return is_stock(nn.SyncBatchNorm, "forward")


class _Ranks(NamedTuple):
    """Gathering, unlike reducing, leaves the order of the merge to us."""

    group: weakref.ref[Any]  # a cached plan must not keep a destroyed group alive
    size: int

    def gather(self, everyone: Tensor, own: Tensor) -> None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed
        gather(everyone, own, group=self.group())
