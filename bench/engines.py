"""Builds the engines that cuDNN's graph API offers for a batch norm, so that each can be timed."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cupy

from nbnorm.cudnn.batch_norm.graph import GraphNormalization
from nbnorm.cudnn.batch_norm.operations import Problem
from nbnorm.cudnn.graph import engines, nodes
from nbnorm.cudnn.graph.engines import Addresses, Plan
from nbnorm.cudnn.library import load
from nbnorm.kernels.tensor.context import ExecutionContext
from nbnorm.kernels.tensor.layout import ReductionView

LISTS = 3, 1, engines.FALLBACK  # the heuristic's modes A and B, and its fallback
KNOB = 7  # a kind of descriptor; then attributes
CONFIG_KNOBS, KNOB_KIND, KNOB_VALUE, ENGINE_INDEX = 302, 600, 601, 1301
MOST_KNOBS = 32


class OnPlans(GraphNormalization):
    """Runs the plan that it is given for each direction, whatever the heuristic prefers."""

    def __init__(
        self, ctx: ExecutionContext, view: ReductionView, fused: int, plans: dict[str, Plan]
    ) -> None:
        super().__init__(ctx, view, fused)
        self._plans = plans

    def _launch(self, problem: Problem, addresses: Addresses) -> None:
        plan, ctx = self._plans[problem.direction], self._ctx
        plan.bind(load().handle(ctx), addresses, ctx.scratch(plan.workspace_bytes))()


def build(ctx: ExecutionContext, problems: Sequence[Problem], most: int) -> list[list[Plan]]:
    """For each problem, plans from the first `most` of each list. Each compiles, so all at once."""
    handle = load().handle(ctx)

    def attempt(config: nodes.Node) -> Plan | None:
        cupy.cuda.runtime.setDevice(ctx.device)
        try:
            return Plan(handle, config)
        except RuntimeError:  # the lists include engines that do not fit
            return None

    offers = [_distinct(handle, problem, most) for problem in problems]
    with ThreadPoolExecutor() as pool:
        attempts = [pool.map(attempt, configs) for configs in offers]
        return [[plan for plan in plans if plan] for plans in attempts]


def _distinct(handle: int, problem: Problem, most: int) -> list[nodes.Node]:
    lists = (engines.offered(handle, problem, source)[:most] for source in LISTS)
    return list({_identity(config): config for configs in lists for config in configs}.values())


def _identity(config: nodes.Node) -> tuple[int, ...]:
    [engine] = config.children(engines.CONFIG_ENGINE, engines.ENGINE, most=1)
    identity = engine.get(ENGINE_INDEX, nodes.INT64)
    for knob in config.children(CONFIG_KNOBS, KNOB, MOST_KNOBS):
        identity += knob.get(KNOB_KIND, nodes.KNOB_TYPE) + knob.get(KNOB_VALUE, nodes.INT64)
    return tuple(identity)
