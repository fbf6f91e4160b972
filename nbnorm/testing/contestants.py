"""The back ends that `nbnorm fuzz` sets against each other, and what each one promises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ..backends import BY_NAME, Backend
from ..backends.cuda import CudaBackend
from ..backends.steps import StepsBackend
from ..functional import batch_norm, batch_norm_backward
from ..kernels.errors import BackendError
from ..kernels.gpu.policy import Policy
from .arena import Arena
from .cases import Case, Results
from .problem import Out
from .rounding import Tolerance
from .transfer import to_host


@dataclass(frozen=True)
class Contestant:
    backend: Backend
    tolerance: Tolerance = "strict"
    may_refuse: bool = False
    repeatable: bool = True  # the same input gives the same bits
    with_policy: Callable[[Policy], Backend] | None = None

    @property
    def name(self) -> str:
        return self.backend.name


# The first that is present is the one that the others are compared with directly.
# Of two with one name, the first that is present takes part.
CONTESTANTS = (
    Contestant(BY_NAME["cuda"], with_policy=CudaBackend),
    Contestant(BY_NAME["cudnn"], "one_pass", may_refuse=True, repeatable=False),
    Contestant(BY_NAME["cpu"]),
    Contestant(StepsBackend(on_host=False), may_refuse=True),
    Contestant(StepsBackend(on_host=True), may_refuse=True),
)
NAMES = list(dict.fromkeys(contestant.name for contestant in CONTESTANTS))


def present(names: Sequence[str] = ()) -> tuple[list[Contestant], dict[str, str]]:
    """Those that can run here, and why the others cannot. A named one must be able to."""
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"backends must be some of {NAMES}, got {unknown}")
    ready: dict[str, Contestant] = {}
    reasons = {}
    for contestant in CONTESTANTS:
        if contestant.name in (names or NAMES) and contestant.name not in ready:
            try:
                contestant.backend.require()
                ready[contestant.name] = contestant
            except BackendError as error:
                reasons[contestant.name] = str(error)
    missing = {name: reason for name, reason in reasons.items() if name not in ready}
    if names and missing:
        raise BackendError("\n".join(f"{name} is missing: {why}" for name, why in missing.items()))
    return list(ready.values()), missing


class Run(NamedTuple):
    results: Results  # only the forward's, if the backward was refused
    refusal: str | None
    trespass: tuple[str, str] | None


def run_guarded(case: Case, out: Out, forward: Backend, backward: Backend | None) -> Run:
    """`Case.run`, between guard bands."""
    models = {name: value for name, value in vars(case).items() if isinstance(value, np.ndarray)}
    in_place = out == "in_place" and 0 not in case.dy.strides
    blank = [] if out == "new" else ["y"] if in_place else ["y", "dx"]
    arena = Arena(models | dict.fromkeys(blank, case.x), forward.on_host, blank)
    arguments = dict(arena.arrays)
    dy, y, dx = arguments.pop("dy"), arguments.pop("y", None), arguments.pop("dx", None)

    outputs: dict[str, Any] = {}
    refusal = None
    try:
        y, saved = batch_norm(**arguments, **case.options, out=y, backend=forward)
        outputs = {"y": y, "mean": saved.mean, "invstd": saved.invstd}
        if case.options.get("training", True):
            outputs |= {name: arguments.get(name) for name in ("running_mean", "running_var")}
        if backward is not None:
            gradients = batch_norm_backward(dy, saved, out=dy if in_place else dx, backend=backward)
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
    return Run(results, refusal, trespass)
