"""Repeats a launch plan with torch's own guards and allocator: a network pays for each microsecond.

A call whose tensors look like an earlier one's skips describing them. Like torch's batch norm, it
does not look for overlap between its arguments.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_inference_mode_enabled

from ..kernels.errors import LaunchTooLarge
from ..kernels.pipeline.plan import HostCall
from ..kernels.pipeline.problem import cooperative_setting, may_cooperate
from ..kernels.pipeline.runner import Executable, PlanCache
from ._private import current_device
from .replay import Arguments, replay_of

MOST_ALIKE = 16  # plans under one key: they differ in absent tensors, dtypes, strides and the like

_CACHE = PlanCache()


def run(key: Any, arguments: Arguments) -> tuple[Any, ...] | None:
    """The allocations and the metadata given to `keep`, or None if no plan fits and nothing ran.

    `key` is all that the plan depends on but the arguments. It should also tell shapes apart.
    """
    if plans := _CACHE.plans:  # so CUDA is not started here
        key = key, current_device(), cooperative_setting(), is_inference_mode_enabled()
        for replay in plans.get(key, ()):
            try:
                if results := replay(arguments):
                    return results
            except LaunchTooLarge:
                break
    return None


def keep(
    key: Any, arguments: Arguments, executable: Executable, names: Sequence[str], metadata: Any
) -> None:
    """Call it where `run` was called: autocast and the like are part of what must fit."""
    if (
        _on_current_gpu(arguments[0])
        and executable.problem.cooperative == may_cooperate()  # no fallback for one stream
        and all(isinstance(each, Tensor | int | None) for each in arguments)
        and not any(type(step) is HostCall for step in executable.steps)
    ):
        key = key, current_device(), cooperative_setting(), is_inference_mode_enabled()
        replay = replay_of(executable, arguments, current_device(), names, metadata)
        _CACHE.add(key, (replay, *_CACHE.plans.get(key, ()))[:MOST_ALIKE])


def _on_current_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == current_device()
