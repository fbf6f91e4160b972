"""A synchronised norm's launches: each way, this rank's totals, one gather, and then the rest.

Eager and compiled code make the same gathers in the same order, fused or not. So the ranks stay in
step whichever way each one goes. A checkpoint repeats no gather: the compiler orders what it
recomputes by the sizes of the tensors, which may differ between ranks.

Gathering, unlike reducing, leaves the order of the merge to us.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

from torch import Tensor
from torch import distributed as dist

from ...backends.sync import TOTALS, SyncBackend
from ...spec import NormSpec, Operands, Ranks
from .._private import checkpoint_run, functional_gather, group_named, never_recomputed
from .launches import (
    ForwardInfo,
    Results,
    as_planned,
    first_backward,
    first_forward,
    first_moments,
    replay,
)

ALONE = SyncBackend()  # its totals have no room for other ranks'


def joint_forward(spec: NormSpec, operands: Operands) -> Results:
    def gather() -> Tensor:
        group, backend = _place_among(spec.ranks)
        return _gather_in_place(own_moments(spec, operands, backend), group, backend)

    complete = operands._replace(totals=_once_in_a_checkpoint(gather))
    return replay((spec, operands.x.shape), complete) or first_forward(spec, complete)


def _once_in_a_checkpoint(gather: Callable[[], Tensor]) -> Tensor:
    """A recomputation gets what the first run gathered."""
    if (run := checkpoint_run()) is None:
        return gather()
    gathered = run.shared.setdefault("nbnorm_totals", [])
    index = next(run.own.setdefault("nbnorm_layers", count()))
    if index == len(gathered):
        gathered.append(gather())
    return gathered[index]


def joint_backward(
    info: ForwardInfo, x: Tensor, table: Tensor, mask: Tensor | None, dy: Tensor
) -> tuple[Tensor | None, ...]:
    """It gathers even if this rank's x needs no gradient, since another's may."""
    group, backend = _place_among(info.spec.ranks)
    if not (sums := replay((info, backend), (x, table.data_ptr(), mask, dy))):
        x, dy = as_planned(info, x, dy)
        sums = first_sums((info, backend), info, x, table, mask, dy, backend)
    totals, dweight, dbias, _ = sums
    _gather_in_place(totals, group, backend)
    if not (gradients := replay(info, (x, table.data_ptr(), mask, dy, totals))):
        gradients = first_input_gradients(info, info, x, table, mask, dy, totals)
    dx, dresidual, _ = gradients
    return dx, dweight, dbias, dresidual, None


def own_moments(spec: NormSpec, operands: Operands, backend: SyncBackend) -> Tensor:
    key = spec, operands.x.shape, backend
    totals, _ = replay(key, operands) or first_moments(key, spec, operands, backend)
    return totals


def first_sums(
    key: Any, info: ForwardInfo, x: Tensor, table: Tensor, mask: Any, dy: Tensor, backend: Any
) -> tuple[Any, ...]:
    names = TOTALS, "dweight", "dbias"
    return first_backward(key, info, x, table, mask, dy, backend=backend, names=names)


def first_input_gradients(
    key: Any, info: ForwardInfo, x: Tensor, table: Tensor, mask: Any, dy: Tensor, totals: Tensor
) -> tuple[Any, ...]:
    info = ForwardInfo(info.spec, info.settings._replace(weight=None, bias=None))
    names = "dx", "dresidual"
    return first_backward(key, info, x, table, mask, dy, totals, backend=ALONE, names=names)


def traceable_gather(own: Tensor, ranks: Ranks) -> Tensor:
    """For a compiled graph, which knows of functional collectives only."""
    with never_recomputed():
        sent = own.cpu() if ranks.through_host else own
        return functional_gather(sent, ranks.size, ranks.group_name).to(own.device)


def _place_among(ranks: Any) -> tuple[Any, SyncBackend]:
    group = group_named(ranks.group_name)
    return group, SyncBackend(ranks.size, group.rank())


def _gather_in_place(totals: Tensor, group: Any, backend: SyncBackend) -> Tensor:
    """That spares a copy. It runs on the current stream, where a functional one has its own."""
    size = len(totals) // backend.parts
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed
    gather(totals, totals.narrow(0, backend.part * size, size), group=group)
    return totals
