"""Each norm under torch.compile, and the processes that compile them side by side."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any

import torch

from .layers import random_layer, run_once
from .peers.batch_norm import Implementation, Inductor, Layer
from .peers.engines import workers
from .peers.group_norm import TorchGroups, TorchInstances
from .suites import Site, Work
from .timing import random_tensor


class InductorGroups(TorchGroups):
    """Its y is laid out like x, which spares it the copies that a network would not make."""

    def __init__(self, layer: Layer, work: Work) -> None:
        super().__init__(layer, work)
        torch.compiler.reset()
        self._compiled = torch.compile(self._like_x, dynamic=False, fullgraph=True)

    def run(self, x: Any, weight: Any, bias: Any) -> Any:
        return self._compiled(x, weight, bias)

    def _like_x(self, x: Any, weight: Any, bias: Any) -> Any:
        y = TorchGroups.run(self, x, weight, bias)
        if x.is_contiguous():
            return y
        order = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        return y.contiguous(memory_format=order)


class InductorInstances(InductorGroups, TorchInstances):
    pass


BY_NORM: dict[str, type[Implementation]] = {
    "batch": Inductor,
    "group": InductorGroups,
    "instance": InductorInstances,
}


def compile_ahead(workloads: Iterable[tuple[Site, str, str, Work]]) -> None:
    """Fills Inductor's cache on disk. What fails here is met again, and reported, when timed.

    The main module must have no global named `torch`: pickle, and so the cache's key, may then
    name another home for torch's memory formats here than in the workers.
    """
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool
    with suppress(BrokenExecutor), workers() as pool:
        for workload in workloads:
            pool.submit(_compile, *workload)


def _compile(site: Site, dtype: str, layout: str, work: Work) -> None:
    x, residual, dy = (random_tensor(site.shape, dtype, layout) for _ in range(3))
    for variant in BY_NORM[site.norm].variants(random_layer(x, site.groups), work, x, 1):
        run_once(variant, x, residual, dy)
