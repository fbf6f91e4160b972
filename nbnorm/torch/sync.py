"""`torch.nn.SyncBatchNorm` on our kernels.

Nothing that can differ between ranks may lead to torch's code, whose collectives are not ours.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.compiler import is_dynamo_compiling

from ..spec import NormSpec, Operands, Ranks
from ._private import (
    BatchNormBase,
    check_rank,
    constant_when_compiled,
    copy_the_world,
    group_named,
    never_compiled,
    saved_tensor_hooks,
)
from .eligibility import PATCHED, SUBCLASS, obstacle, only_overrides_functions, readable
from .functional import may_hold_our_operator
from .modules import STOCK_CLASSES, OnOurKernels
from .ops.autograd import normalize_jointly
from .ops.hooks import obstacle_under_hooks
from .patches import is_stock

OWN_GROUP = "nbnorm"  # the same in every process and run, since cached graphs hold it


class SyncBatchNorm(OnOurKernels, nn.SyncBatchNorm):  # type: ignore[misc]
    """`torch.nn.SyncBatchNorm` on nbnorm's kernels, for CUDA and CPU tensors."""

    def forward(self, input: Tensor) -> Tensor:
        # torch's forward words the error for an input with no channels.
        if not (_is_stock() and check_rank(self, input)) or input.size(1) == 0:
            return nn.SyncBatchNorm.forward(self, input)
        ranks = ranks_of(self)
        if ranks is None:
            return super().forward(input)
        if not (input.is_cuda or input.is_cpu):
            return nn.SyncBatchNorm.forward(self, input)
        if is_dynamo_compiling() and may_hold_our_operator():
            name = _group_to_gather_on(ranks.group_name)
            through_host = input.is_cuda and _gathers_by_gloo(name)
            return self._compiled_forward(input, Ranks(name, ranks.size, through_host))
        return self._synchronised(input, ranks)

    def _torchs_forward(self, x: Tensor) -> Tensor:
        return BatchNormBase.forward(self, x)  # the synchronised one refuses CPU tensors

    def _on_our_kernels(
        self, x: Tensor, residual: Any = None, activation: Any = None, slope: float = 0.0
    ) -> Tensor | str:
        """With ranks, only a fused call comes here. Given a reason, it runs unfused."""
        if not (_is_stock() and check_rank(self, x)):
            return PATCHED
        if (ranks := ranks_of(self)) is None:
            return super()._on_our_kernels(x, residual, activation, slope)
        spec, operands = self._records(x, residual, activation, slope)
        if reason := _obstacle_to_fusing(spec, operands):
            return reason
        return _normalize_among(ranks, spec, operands)

    @never_compiled
    def _synchronised(self, x: Tensor, ranks: Ranks) -> Tensor:
        spec, operands = self._records(readable(x, "input"))
        y = _normalize_among(ranks, spec, operands)
        # This copies nothing. It lets a subclass's override give y its class and metadata.
        return y.type_as(x) if only_overrides_functions(x) else y


STOCK_CLASSES[SyncBatchNorm] = nn.SyncBatchNorm


class GroupOfOne(dist.ProcessGroup):  # type: ignore[misc]
    """With it, torch's layer or ours runs alone. To register a real one needs all ranks."""

    group_name = "nbnorm.alone"  # Dynamo asks for it

    def __init__(self) -> None:
        super().__init__(0, 1)


def ranks_of(layer: nn.SyncBatchNorm) -> Ranks | None:
    """None where the layer is a plain one. It makes no group, so one rank may ask alone."""
    if not (layer.training and dist.is_available() and dist.is_initialized()):
        return None
    group = layer.process_group if layer.process_group is not None else dist.group.WORLD
    size = 1 if isinstance(group, GroupOfOne) else dist.get_world_size(group)
    return Ranks(group.group_name, size) if size > 1 else None


def _normalize_among(ranks: Ranks, spec: NormSpec, operands: Operands) -> Tensor:
    ranks = Ranks(_group_to_gather_on(ranks.group_name), ranks.size)
    return normalize_jointly(spec._replace(ranks=ranks), operands)


@constant_when_compiled
def _group_to_gather_on(layers_group: str) -> str:
    """Ours stands in for the world. On that, DDP's all-reduces would fall between our gathers at
    other places in a compiled backward than in an eager one.

    It is made just before the first gather is run or traced, which every rank reaches. Other groups
    get no copy. Only their members would make it, but NCCL may split it from the world, which takes
    every rank, and torch names some later groups by how many each rank has.
    """
    if layers_group != dist.group.WORLD.group_name:
        return layers_group
    with suppress(RuntimeError):  # this world has none yet
        return group_named(OWN_GROUP).group_name
    copy_the_world(OWN_GROUP)
    return OWN_GROUP


def _obstacle_to_fusing(spec: NormSpec, operands: Operands) -> str | None:
    reason = obstacle_under_hooks(spec, operands) if saved_tensor_hooks() else None
    if (reason := reason or obstacle(spec, operands)) is SUBCLASS:
        return "a synchronised layer is not fused on a tensor subclass"
    if reason or operands.residual is None or not torch.is_grad_enabled():
        return reason
    own = operands.x, operands.weight, operands.bias
    if operands.residual.requires_grad and not any(t is not None and t.requires_grad for t in own):
        return "its backward would gather, and that of an unfused rank would not"
    return None


@constant_when_compiled
def _is_stock() -> bool:
    return is_stock(nn.SyncBatchNorm, "forward")


@constant_when_compiled
def _gathers_by_gloo(group_name: str) -> bool:
    """For CUDA tensors. Its functional gather would read them as if they were the host's."""
    return "cuda:gloo" in dist.get_backend_config(group_named(group_name))
