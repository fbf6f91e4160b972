"""Runs a model without the other ranks, who may not have called `report` or `compare`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._private import uncompiled
from ..sync import GroupOfOne, ranks_of


def bare(model: nn.Module) -> nn.Module:
    """Less the wrappers of `torch.compile` and `DistributedDataParallel`."""
    model = uncompiled(model)
    if isinstance(model, DistributedDataParallel):
        return bare(model.module)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    for name, module in model.named_modules():
        if isinstance(module, (DistributedDataParallel, *sharded)):
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}, which cannot run without "
                "the other ranks; pass the model before you wrap or shard it"
            )
    return model


@contextmanager
def alone(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Inside, each `SyncBatchNorm` has a group of one. Yields those that would have gathered."""
    layers = [each for each in model.modules() if isinstance(each, nn.SyncBatchNorm)]
    joined = list(filter(ranks_of, layers))
    with ExitStack() as undo:
        for layer in layers:
            undo.callback(setattr, layer, "process_group", layer.process_group)
            layer.process_group = GroupOfOne()
        yield joined
