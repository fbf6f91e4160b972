"""Launches a forward or a backward: the first through the pipeline, and its repeats by a replay.

A network pays for each microsecond, so a call whose tensors look like an earlier one's skips
describing them. Like torch's batch norm, it does not look for overlap between its arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from ...backends import Choice
from ...backends.sync import SyncBackend
from ...calls import run_backward, run_forward
from ...kernels.errors import LaunchTooLarge
from ...kernels.passes import MASK
from ...kernels.pipeline.plan import HostCall
from ...kernels.pipeline.request import cooperative_setting, may_cooperate
from ...kernels.pipeline.runner import MOST_PLANS, Executable, PlanCache
from ...kernels.tensor.array import Array, as_array
from ...kernels.tensor.context import element_strides
from ...kernels.tensor.layout import laid_out_alike
from ...results import Saved, Settings
from ...spec import NormSpec, Operands
from .._private import current_device
from .replay import Arguments, replay_of

MOST_ALIKE = 16  # plans under one key: they differ in absent tensors, dtypes, strides and the like
GRADIENTS = "dx", "dweight", "dbias", "dresidual"

_CACHE = PlanCache()


@dataclass(frozen=True, eq=False)  # hashed by identity, for speed
class ForwardInfo:
    """A forward as it was asked for and as it was planned. It keys the backward's plans."""

    spec: NormSpec
    settings: Settings
    backend: Choice = "auto"
    reserve: dict[str, Array] = field(default_factory=dict)  # the ranks' counts, if any


shared_info: Any = lru_cache(maxsize=MOST_PLANS)(ForwardInfo)

# y, the table of statistics, the sign mask after an add and an activation, and the rest.
Results = tuple[Tensor, Tensor, Tensor | None, ForwardInfo]


def replay(key: Any, arguments: Arguments) -> Any:
    """Launches again as an earlier call like this one did. If there was none, it returns None.

    `key` is all that the plan depends on but the arguments. It should also tell shapes apart.
    """
    if plans := _CACHE.plans:  # so CUDA is not started here
        key = key, current_device(), cooperative_setting(), is_inference_mode_enabled()
        for repeat in plans.get(key, ()):
            try:
                if results := repeat(arguments):
                    return results
            except LaunchTooLarge:
                break
    return None


def first_forward(spec: NormSpec, operands: Operands) -> Results:
    """From now on, `replay((spec, x.shape), operands)` repeats it."""
    backend = SyncBackend(spec.ranks) if spec.ranks else "auto"
    y, saved, executable = run_forward(spec, operands, backend)
    settings, table = saved._settings, saved._statistics.native
    if spec.ranks:
        return y, table, None, ForwardInfo(spec, settings, backend, saved._reserve)
    if not any(t is not None and t.requires_grad for t in (operands.weight, operands.bias)):
        # With frozen statistics too, that spares the backward a reduction.
        settings = settings._replace(weight=None, bias=None)
    info = shared_info(spec._replace(momentum=None), settings)
    _keep((spec, operands.x.shape), operands, executable, ("y", "statistics", MASK), info)
    return y, table, saved._reserve[MASK].native if saved._reserve else None, info


def first_backward(
    key: Any, info: ForwardInfo, x: Tensor, table: Tensor, mask: Tensor | None, dy: Tensor
) -> tuple[Any, ...]:
    """The `GRADIENTS` and a None. `replay(key, (x, table.data_ptr(), mask, dy))` repeats it."""
    wanted = info.settings.view.working
    if not (info.spec.ranks or laid_out_alike(as_array(dy, "dy").layout, wanted)):
        # As after a pool or a sum. A plan that makes a copy of its own has no replay.
        dy = dy.new_empty_strided(wanted.shape, element_strides(wanted)).copy_(dy)
    x = x.to(dy.device, dy.dtype)  # a hook on saved tensors may have changed either
    if gradients := replay(key, arguments := (x, table.data_ptr(), mask, dy)):
        return gradients
    reserve = info.reserve if mask is None else {MASK: as_array(mask.to(torch.uint8), MASK)}
    saved = Saved(as_array(x, "x"), as_array(table, "table"), info.settings, reserve, None)
    found, executable = run_backward(dy, saved, None, info.backend)
    if mask is None or mask.dtype is torch.uint8:
        _keep(key, arguments, executable, GRADIENTS, None)
    return *(found[name] for name in GRADIENTS), None


def _keep(
    key: Any, arguments: Arguments, executable: Executable, names: Sequence[str], last: Any
) -> None:
    if (
        _on_current_gpu(arguments[0])
        and executable.request.cooperative == may_cooperate()  # no fallback for one stream
        and all(isinstance(each, Tensor | int | None) for each in arguments)
        and not any(type(step) is HostCall for step in executable.steps)
    ):
        key = key, current_device(), cooperative_setting(), is_inference_mode_enabled()
        repeat = replay_of(executable, arguments, current_device(), names, last)
        _CACHE.add(key, (repeat, *_CACHE.plans.get(key, ()))[:MOST_ALIKE])


def _on_current_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == current_device()
