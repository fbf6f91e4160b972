"""Launches a forward or a backward: the first through the pipeline, and its repeats by a replay.

A network pays for each microsecond, so a call whose tensors look like an earlier one's skips
describing them. Like torch's batch norm, it does not look for overlap between its arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from ...backends.sync import TOTALS, SyncBackend
from ...calls import run_backward, run_forward, run_moments
from ...kernels.errors import LaunchTooLarge
from ...kernels.gpu.staging import is_usable_slice, squares_of
from ...kernels.passes import MASK
from ...kernels.pipeline.plan import HostCall
from ...kernels.pipeline.request import cooperative_setting, margin_setting, may_cooperate
from ...kernels.pipeline.runner import MOST_PLANS, Executable, PlanCache
from ...kernels.tensor.array import Array, as_array
from ...kernels.tensor.context import element_strides
from ...kernels.tensor.layout import laid_out_alike
from ...results import Saved, Settings
from ...spec import NormSpec, Operands
from .._private import current_device
from .replay import Arguments, Replay, replay_of

MOST_ALIKE = 16  # plans under one key: they differ in absent tensors, dtypes, strides and the like
GRADIENTS = "dx", "dweight", "dbias", "dresidual"

_CACHE = PlanCache()


@dataclass(frozen=True, eq=False)  # hashed by identity, for speed
class ForwardInfo:
    """A forward as it was asked for and as it was planned. It keys the backward's plans."""

    spec: NormSpec
    settings: Settings


shared_info: Any = lru_cache(maxsize=MOST_PLANS)(ForwardInfo)

# y, the table of statistics, the sign mask after an add and an activation, and the rest.
Results = tuple[Tensor, Tensor, Tensor | None, ForwardInfo]


def replay(key: Any, arguments: Arguments) -> Any:
    """Launches again as an earlier call like this one did. If there was none, it returns None.

    `key` is all that the plan depends on but the arguments. It should also tell shapes apart.
    """
    if plans := _CACHE.plans:  # so CUDA is not started here
        for repeat in plans.get(_with_circumstances(key), ()):
            try:
                if results := repeat(arguments):
                    return results
            except LaunchTooLarge:
                break
    return None


def _with_circumstances(key: Any) -> tuple[Any, ...]:
    inference = is_inference_mode_enabled()
    return key, current_device(), cooperative_setting(), margin_setting(), inference


def first_forward(spec: NormSpec, operands: Operands) -> Results:
    """From now on, `replay((spec, x.shape), operands)` repeats it."""
    backend = "auto" if operands.totals is None else SyncBackend()
    y, saved, executable = run_forward(spec, operands, backend)
    settings, table = saved._settings, saved._statistics.native
    if not any(t is not None and t.requires_grad for t in (operands.weight, operands.bias)):
        # With frozen statistics too, that spares the backward a reduction.
        settings = settings._replace(weight=None, bias=None)
    info = shared_info(spec._replace(momentum=None), settings)
    _keep((spec, operands.x.shape), operands, executable, ("y", "statistics", MASK), info)
    return y, table, saved._reserve[MASK].native if saved._reserve else None, info


def first_moments(key: Any, spec: NormSpec, operands: Operands, backend: SyncBackend) -> Any:
    """A synchronised forward's first call, for its `TOTALS` and a None."""
    totals, executable = run_moments(spec, operands, backend)
    _keep(key, operands, executable, (TOTALS,), None)
    return totals, None


def first_backward(
    key: Any,
    info: ForwardInfo,
    x: Tensor,
    table: Tensor,
    mask: Tensor | None,
    dy: Tensor,
    *totals: Tensor,
    backend: str | SyncBackend = "auto",
    names: Sequence[str] = GRADIENTS,
) -> tuple[Any, ...]:
    """The named results and a None.

    `replay(key, (x, table.data_ptr(), mask, dy, *totals))` repeats it.
    """
    x, dy = as_planned(info, x, dy)
    if results := replay(key, arguments := (x, table.data_ptr(), mask, dy, *totals)):
        return results
    reserve = {} if mask is None else {MASK: as_array(mask.to(torch.uint8), MASK)}
    saved = Saved(as_array(x, "x"), as_array(table, "table"), info.settings, reserve, None)
    found, executable = run_backward(dy, saved, None, backend, *totals)
    if mask is None or mask.dtype is torch.uint8:
        _keep(key, arguments, executable, names, None)
    return *(found[name] for name in names), None


def as_planned(info: ForwardInfo, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """x and dy as the backward's kernels take them."""
    wanted = info.settings.working_y
    if not _needs_only_launches(as_array(dy, "dy"), info.settings, _gpu_of(dy) is not None):
        # As after a pool or a sum. A plan that makes CuPy's or NumPy's copy has no replay.
        dy = dy.new_empty_strided(wanted.shape, element_strides(wanted)).copy_(dy)
    return x.to(dy.device, dy.dtype), dy  # a hook on saved tensors may have changed either


def _needs_only_launches(dy: Array, settings: Settings, on_gpu: bool) -> bool:
    if laid_out_alike(dy.layout, settings.working_y):
        return True
    is_slice = not settings.convolution and is_usable_slice(dy, settings.view)
    return on_gpu and (is_slice or squares_of(dy, settings.working_y) is not None)


def _keep(
    key: Any, arguments: Arguments, executable: Executable, names: Sequence[str], last: Any
) -> None:
    if (
        (device := _gpu_of(arguments[0])) is not None
        and executable.request.cooperative == may_cooperate()  # no fallback for one stream
        and all(isinstance(each, Tensor | int | None) for each in arguments)
        and not any(type(step) is HostCall for step in executable.steps)
    ):
        repeat = replay_of(executable, arguments, device, names, last)
        if device != current_device():  # as after `model.to("cuda:1")` alone
            repeat = partial(_on_device, device, repeat)
        key = _with_circumstances(key)
        _CACHE.add(key, (repeat, *_CACHE.plans.get(key, ()))[:MOST_ALIKE])


def _gpu_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def _on_device(device: int, repeat: Replay, arguments: Arguments) -> Any:
    with torch.cuda.device(device):  # it creates no context on the device that it goes back to
        return repeat(arguments)
