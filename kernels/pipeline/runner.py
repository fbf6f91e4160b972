"""Runs a call by its plan, and caches plans: planning costs several times what launching does."""

import threading
from numbers import Number
from typing import Any

from ..errors import LaunchTooLarge
from ..tensor.array import Array
from ..tensor.context import context_of
from .plan import HostCall, bind
from .request import Planner, Request, describe

MOST_PLANS = 1024  # for each thread


class Executable:
    """A request's plan, with its kernels loaded on the first run."""

    def __init__(self, request: Request) -> None:
        self.request, self.plan = request, request.plan()
        self._first = request.arrays[0][0]
        # Plain tuples unpack faster than named ones.
        self._allocations = [(name, layout, out) for name, layout, out in self.plan.allocations]
        self.steps: list[Any] = []  # the plan's, with each launch as the `Start` that it loaded to

    def run(self, arrays: dict[str, Array], addresses: list[int]) -> dict[str, Array]:
        """Returns the arguments and the allocations by name. The first sets the context."""
        plan, results = self.plan, arrays.copy()
        mutated = {name: arrays[name] for name in plan.mutated} if plan.mutated else None
        with context_of(arrays[self._first], arrays.values(), mutated) as ctx:
            # Loading and allocating may fail, so they come before anything is written.
            if not self.steps:
                self.steps = [
                    step if type(step) is HostCall else plan.launcher.load(step)
                    for step in plan.steps
                ]
            for name, layout, output in self._allocations:
                results[name] = array = ctx.empty(layout) if output else ctx.temporary(layout)
                addresses.append(array.address)
            stream = 0 if ctx.stream is None else ctx.stream.ptr
            for step in self.steps:
                if type(step) is HostCall:
                    arguments = bind(step.arguments, list(results.values()))
                    results.update(step.function(ctx, *arguments) or ())
                else:
                    step(stream, addresses)
        return results


class PlanCache(threading.local):
    """A loaded launch holds its arguments, so threads cannot share one."""

    def __init__(self) -> None:
        self.plans: dict[Any, Any] = {}

    def add(self, key: Any, plan: Any) -> None:
        if len(self.plans) >= MOST_PLANS:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = plan


_CACHE = PlanCache()


def run(
    planner: Planner, arrays: dict[str, Array], options: tuple[Any, ...] = ()
) -> tuple[dict[str, Array], Executable]:
    """The arguments and the allocations by name, and what ran."""
    fields, addresses = describe(planner, arrays, options)
    executable = _executable(fields)
    try:
        return executable.run(arrays, addresses), executable
    except LaunchTooLarge:  # only a launch finds out that its stream has part of the GPU
        executable = _executable(executable.request._replace(cooperative=False))
    return executable.run(arrays, addresses[: len(arrays)]), executable


def _executable(fields: tuple[Any, ...]) -> Executable:
    try:
        found, hashable = _CACHE.plans.get(fields), True
    except (TypeError, ValueError):  # an option that cannot be hashed or compared, such as a list
        found, hashable = None, False
    if found is None:
        found = Executable(Request(*fields))
        if hashable and not _can_change(found.request.options):
            _CACHE.add(fields, found)
    return found


def _can_change(option: Any) -> bool:
    """A torch scalar serves as an integer, but it is hashed by its identity."""
    if isinstance(option, tuple):
        return any(map(_can_change, option))
    return hasattr(type(option), "__index__") and not isinstance(option, Number)
