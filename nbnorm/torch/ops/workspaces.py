"""Workspaces that are cleared many at a time, which spares a persistent kernel's call a launch.

Each is used once, and on the default stream alone. That cannot be captured, and a graph's second
replay would find the first one's partials.
"""

import threading
from functools import cache

import torch
from torch import Tensor

from ...kernels.gpu.codegen.variants import CLEAR_PARTIALS
from ...kernels.pipeline.plan import WORKSPACE, WORKSPACE_ALIGNMENT, LaunchPlan
from .._private import empty_on_cuda

BATCH_BYTES = 2**20  # the most that torch takes from its pool of small blocks
LARGEST = BATCH_BYTES // 4


class Workspaces:
    def __init__(self) -> None:
        self._lock, self._start, self._left = threading.Lock(), 0, 0
        self._batch: Tensor

    def take(self, nbytes: int) -> tuple[Tensor, int]:
        """A tensor to hold until the launches are made, and the address of the workspace in it."""
        with self._lock:
            if self._left < nbytes:
                batch = empty_on_cuda((BATCH_BYTES,), (1,), torch.uint8).fill_(0xFF)
                self._batch, self._start, self._left = batch, batch.data_ptr(), BATCH_BYTES
            self._left = (self._left - nbytes) & -WORKSPACE_ALIGNMENT
            return self._batch, self._start + self._left


@cache
def workspaces_of(device: int) -> Workspaces:
    """Threads share them: a fork would free another thread's tensor, where CUDA cannot be used."""
    return Workspaces()


def is_clearing(step: object) -> bool:
    return getattr(step, "variant", None) == CLEAR_PARTIALS


def cleared_workspace(plan: LaunchPlan) -> int | None:
    """Its place among the allocations, if the plan clears one that is small enough."""
    if not any(map(is_clearing, plan.steps)):
        return None
    place = [allocation.name for allocation in plan.allocations].index(WORKSPACE)
    return place if plan.allocations[place].layout.size <= LARGEST else None
