"""Builds the engines that cuDNN's graph API offers for a norm, so that each can be timed.

It offers some 30 for each computation, and each takes half a second to compile.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import repeat

from nbnorm.cudnn.batch_norm.graph import GraphNormalization
from nbnorm.cudnn.batch_norm.operations import BATCH_NORM, NormComputation
from nbnorm.cudnn.descriptors import NHWC
from nbnorm.cudnn.graph import engines, nodes
from nbnorm.cudnn.graph.engines import Addresses, ExecutionPlan
from nbnorm.cudnn.library import load
from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.tensor.context import CuPyContext, ExecutionContext
from nbnorm.kernels.tensor.layout import ReductionView

LISTS = 3, 1, engines.FALLBACK  # the heuristic's modes A and B, and its fallback
KNOB = 7  # a kind of descriptor; then attributes, and a type of attribute
CONFIG_KNOBS, PLAN_JSON, KNOB_KIND, KNOB_VALUE, ENGINE_INDEX = 302, 405, 600, 601, 1301
CHAR = 24
MOST_KNOBS = 32
MOST_WORKERS = 16  # each has a CUDA context

_COMPILED: dict[tuple[NormComputation, int], list[bytes]] = {}


class OnPlans(GraphNormalization):
    """Runs the plan that it is given for each direction, whatever the heuristic prefers."""

    def __init__(
        self,
        ctx: ExecutionContext,
        view: ReductionView,
        fused: int,
        plans: dict[str, ExecutionPlan],
    ) -> None:
        super().__init__(ctx, view, fused)
        self._plans = plans

    def _launch(self, computation: NormComputation, addresses: Addresses) -> None:
        plan, ctx = self._plans[computation.direction], self._ctx
        plan.bind(load().handle(ctx), addresses, ctx.scratch(plan.workspace_bytes))()


class _Serialized(ExecutionPlan):
    """A plan that another process has compiled."""

    def __init__(self, handle: int, text: bytes) -> None:
        self._node = node = nodes.Node(engines.PLAN)
        load().call("cudnnBackendSetAttribute", node.pointer, PLAN_JSON, CHAR, len(text), text)
        node.set(engines.PLAN_HANDLE, nodes.HANDLE, handle).finalize()
        [self.workspace_bytes] = node.get(engines.PLAN_WORKSPACE, nodes.INT64)


def plans(ctx: ExecutionContext, computation: NormComputation, most: int) -> list[ExecutionPlan]:
    """From the first `most` engines of the lists, taken together."""
    handle, built = load().handle(ctx), []
    if (computation, most) in _COMPILED:
        with suppress(RuntimeError):  # a plan that cannot be loaded is built again
            return [_Serialized(handle, text) for text in _COMPILED[computation, most]]
    configs: dict[tuple[int, ...], nodes.Node] = {}
    for source in LISTS:
        with suppress(RuntimeError):  # a list may be refused, and the next one not
            for config in engines.offered(handle, computation, source):
                configs.setdefault(_identity(config), config)
    # Channels-first batch norm gets the same engines, far behind the legacy calls, so one will do.
    behind = computation.order != NHWC and computation.norm == BATCH_NORM
    for config in list(configs.values())[: 1 if behind else most]:
        with suppress(RuntimeError):  # the lists include engines that do not fit
            built.append(ExecutionPlan(handle, config))
    return built


def compile_ahead(computations: Iterable[NormComputation], most: int) -> None:
    """So that `plans` has only to load them. On a 16-core host, threads gained nothing."""
    distinct = list(dict.fromkeys(computations))
    with suppress(BrokenExecutor), workers() as pool:  # `plans` builds what is missing
        for computation, texts in zip(
            distinct, pool.map(_compile, distinct, repeat(most)), strict=True
        ):
            if texts is not None:
                _COMPILED[computation, most] = texts


def workers() -> ProcessPoolExecutor:
    count = min(os.cpu_count() or 1, MOST_WORKERS)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _compile(computation: NormComputation, most: int) -> list[bytes] | None:
    """None if a plan cannot be serialized."""
    computation = computation._replace(
        dtype=FLOATS[computation.dtype.name]
    )  # a pickled one is another object
    with suppress(RuntimeError), CuPyContext(0) as ctx:
        return [_serialize(plan._node) for plan in plans(ctx, computation, most)]
    return None


def _serialize(plan: nodes.Node) -> bytes:
    get = partial(load().call, "cudnnBackendGetAttribute", plan.pointer, PLAN_JSON, CHAR)
    size = ctypes.c_int64()
    get(0, ctypes.byref(size), None)
    text = ctypes.create_string_buffer(size.value)
    get(len(text), ctypes.byref(size), text)
    return text.raw


def _identity(config: nodes.Node) -> tuple[int, ...]:
    [engine] = config.children(engines.CONFIG_ENGINE, engines.ENGINE, most=1)
    identity = engine.get(ENGINE_INDEX, nodes.INT64)
    for knob in config.children(CONFIG_KNOBS, KNOB, MOST_KNOBS):
        identity += knob.get(KNOB_KIND, nodes.KNOB_TYPE) + knob.get(KNOB_VALUE, nodes.INT64)
    return tuple(identity)
