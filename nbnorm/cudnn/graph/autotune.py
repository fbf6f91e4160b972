"""Chooses a computation's plan, by the heuristic or by timing, and remembers the choice."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice

from ...kernels.errors import BackendError
from ...kernels.tensor.array import import_cupy
from ...kernels.tensor.capture import hold_for_graph
from ...kernels.tensor.context import ExecutionContext
from ..library import load
from .engines import FALLBACK, RECOMMENDED, Addresses, Computation, ExecutionPlan, Rules, plans

MOST_REMEMBERED = 1024
MOST_TIMED = 10  # of each list
TIMED_LAUNCHES = 3


class _Chosen(threading.local):
    """For each thread, since cuDNN does not promise that two can run one plan at once."""

    def __init__(self) -> None:
        self.plans: OrderedDict[tuple[int, Computation, Rules], ExecutionPlan] = OrderedDict()


_CHOSEN = _Chosen()


def execute(
    ctx: ExecutionContext, computation: Computation, rules: Rules, addresses: Addresses
) -> None:
    """Launch on tensors that are dense, aligned and in the computation's order."""
    handle, key, chosen = load().handle(ctx), (ctx.device, computation, rules), _CHOSEN.plans
    if key in chosen:
        chosen.move_to_end(key)
        _launch(ctx, handle, chosen[key], addresses)
    else:
        chosen[key] = _choose_and_launch(ctx, handle, computation, rules, addresses)
        if len(chosen) > MOST_REMEMBERED:
            chosen.popitem(last=False)


def _launch(ctx: ExecutionContext, handle: int, plan: ExecutionPlan, addresses: Addresses) -> None:
    plan.bind(handle, addresses, ctx.scratch(plan.workspace_bytes))()
    if ctx.capturing():
        hold_for_graph(ctx.stream.ptr, [plan])  # it may own the code of its kernels


def _choose_and_launch(
    ctx: ExecutionContext, handle: int, computation: Computation, rules: Rules, addresses: Addresses
) -> ExecutionPlan:
    refusals: list[str] = []  # not the errors, whose tracebacks would tie the tensors into a cycle
    lists = [
        plans(handle, computation, rules, source, refusals) for source in (RECOMMENDED, FALLBACK)
    ]
    candidates = chain(*lists)
    if rules.autotune:
        if ctx.capturing():
            raise BackendError(
                "autotune waits for the device, so it cannot be captured; make the same call "
                "once before the capture"
            )
        # Without tensor cores, the fallback list has filter gradients that are twice as fast.
        timed = lists[:1] if rules.tensor_cores else lists
        foremost = [plan for each in timed for plan in islice(each, MOST_TIMED)]
        with _trial(ctx) as trial:
            candidates = chain(_fastest_first(trial, handle, foremost, addresses), candidates)
    for plan in candidates:
        try:
            with _trial(ctx) as trial:
                _launch(trial, handle, plan, addresses)
        except BackendError as error:  # some engines refuse only now, before they launch
            refusals.append(str(error))
        else:
            return plan
    reason = f". The last refusal: {refusals[-1]}" if refusals else ""
    raise BackendError(computation.refusal(rules) + reason)


def _trial(ctx: ExecutionContext) -> ExecutionContext:
    """The same stream and allocator. Its workspace is freed before the next trial takes one."""
    return type(ctx)(ctx.device)


def _fastest_first(
    ctx: ExecutionContext, handle: int, candidates: list[ExecutionPlan], addresses: Addresses
) -> list[ExecutionPlan]:
    workspace = ctx.scratch(max((plan.workspace_bytes for plan in candidates), default=0))
    times = {}
    for plan in candidates:
        with suppress(BackendError):
            times[plan] = _milliseconds(ctx, plan.bind(handle, addresses, workspace))
    return sorted(times, key=times.__getitem__)


def _milliseconds(ctx: ExecutionContext, launch: Callable[[], None]) -> float:
    """The best of a few launches. One more loads the kernels, and keeps the device busy."""
    cuda = import_cupy().cuda
    events = [cuda.Event() for _ in range(TIMED_LAUNCHES + 1)]
    for event in events:
        launch()
        event.record(ctx.stream)
    events[-1].synchronize()
    return min(map(cuda.get_elapsed_time, events, events[1:]))
