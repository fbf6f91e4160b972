"""Runs a case on a back end with all its arrays in an `Arena`."""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from ...backends import Backend
from ...kernels.errors import BackendError
from ..arrays.arena import Arena
from ..arrays.transfer import to_host
from ..oracle.cases import RUNNING_STATE, Case, Results
from ..problem import Out


class Run(NamedTuple):
    results: Results  # only the forward's, if the backward was refused
    refusal: str | None
    trespass: tuple[str, str] | None


def run_between_guard_bands(
    case: Case, out: Out, forward: Backend, backward: Backend | None, earlier: Case | None = None
) -> Run:
    """`Case.run`, between guard bands. The `earlier` case is run first, in the same memory."""
    models = {name: value for name, value in vars(case).items() if isinstance(value, np.ndarray)}
    in_place = out == "in_place" and 0 not in case.dy.strides
    blank = [] if out == "new" else ["y"] if in_place else ["y", "dx"]
    arena = Arena(models | dict.fromkeys(blank, case.x), forward.on_host, blank)
    if earlier is not None:
        arena.refill(vars(earlier))
        _run(arena, earlier, in_place, forward, backward)
        arena.refill(models)
    return _run(arena, case, in_place, forward, backward)


def _run(
    arena: Arena, case: Case, in_place: bool, forward: Backend, backward: Backend | None
) -> Run:
    arguments = dict(arena.arrays)
    dy, y, dx = arguments.pop("dy"), arguments.pop("y", None), arguments.pop("dx", None)

    outputs: dict[str, Any] = {}
    refusal = None
    try:
        y, saved = case.call(**arguments, out=y, backend=forward)
        outputs = {"y": y, "mean": saved.mean, "invstd": saved.invstd}
        if case.options.get("training", True):
            outputs |= {name: arguments.get(name) for name in RUNNING_STATE}
        if backward is not None:
            gradients = case.backward(dy, saved, out=dy if in_place else dx, backend=backward)
            outputs |= {field.name: getattr(gradients, field.name) for field in fields(gradients)}
    except BackendError as error:
        refusal = str(error)

    slots = {id(array): slot for slot, array in arena.arrays.items()}
    inside = {name: slots[id(array)] for name, array in outputs.items() if id(array) in slots}
    written, trespass = arena.collect(inside.values())
    results = {
        name: written[inside[name]] if name in inside else to_host(array)
        for name, array in outputs.items()
        if array is not None
    }
    if "num_batches_tracked" in results:
        results["num_batches_tracked"] = results["num_batches_tracked"].astype(np.float64)
    return Run(results, refusal, trespass)
