"""Repeats a launch plan with torch's own guards and allocator: a network pays for each microsecond.

A call whose tensors look like an earlier one's skips describing them. Like torch's batch norm, it
does not look for overlap between its arguments.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.errors import LaunchTooLarge
from ..kernels.pipeline.plan import HostCall
from ..kernels.pipeline.problem import may_cooperate
from ..kernels.pipeline.runner import Executable, PlanCache
from ..kernels.tensor.context import element_strides
from ._private import current_device, current_stream, empty_on_cuda, tensor_guard
from .dispatch import has_memory, span_of

MOST_ALIKE = 8  # plans under one key: they differ in dtypes, strides, autocast and the like

_CACHE = PlanCache()


class GuardedPlan:
    """A plan that only launches, for tensors like these on the current device."""

    def __init__(self, executable: Executable, tensors: list[Tensor], metadata: Any) -> None:
        self.metadata, self._launches = metadata, executable.steps
        self.fits, self.spans = tensor_guard(tensors), list(map(span_of, tensors))
        self.alignments = [tensor.data_ptr() & 15 for tensor in tensors]
        self._device = current_device()
        self._allocations = [
            (
                name,
                (layout.shape, tuple(element_strides(layout)), getattr(torch, layout.dtype.name)),
            )
            for name, layout, _ in executable.plan.allocations
        ]

    def run(self, addresses: list[int]) -> dict[str, Tensor]:
        allocated = {}
        for name, description in self._allocations:
            allocated[name] = tensor = empty_on_cuda(*description)
            addresses.append(tensor.data_ptr())
        stream = current_stream(self._device)
        for start in self._launches:
            start(stream, addresses)
        return allocated


def run(tensors: tuple[Any, ...], options: Any) -> tuple[dict[str, Tensor], Any] | None:
    """The allocations by name and the kept metadata, or None if no plan fits and nothing ran.

    `tensors` are in the order of the plan's arguments, with None for an absent one.
    """
    if not _CACHE.plans:  # so CUDA is not started here
        return None
    present = [tensor for tensor in tensors if tensor is not None]
    try:
        plans = _CACHE.plans.get(_key(tensors, options), ())
    except (AttributeError, RuntimeError):  # it has no shape: the slow way reports that
        return None
    for plan in plans:
        if plan.fits(*present) and all(map(has_memory, present, plan.spans)):
            addresses = [tensor.data_ptr() for tensor in present]
            if [address & 15 for address in addresses] == plan.alignments:
                try:
                    return plan.run(addresses), plan.metadata
                except LaunchTooLarge:
                    return None
    return None


def keep(tensors: tuple[Any, ...], options: Any, executable: Executable, metadata: Any) -> None:
    """Call it where `run` was called: autocast and the like are part of what must fit."""
    if (
        _on_current_gpu(tensors[0])
        and executable.problem.cooperative == may_cooperate()  # no fallback for one stream
        and not any(type(step) is HostCall for step in executable.steps)
    ):
        key, present = _key(tensors, options), [t for t in tensors if t is not None]
        plan = GuardedPlan(executable, present, metadata)
        _CACHE.add(key, (plan, *_CACHE.plans.get(key, ()))[:MOST_ALIKE])


def _on_current_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == current_device()


def _key(tensors: tuple[Any, ...], options: Any) -> tuple[Any, ...]:
    modes = may_cooperate(), torch.is_inference_mode_enabled()
    return options, tensors[0].shape, current_device(), modes, *map(type, tensors)
