"""Carries a call out: by its recipe if there is one, else by checking and planning it."""

from __future__ import annotations

from typing import Any

from . import backends, replay
from .backends import Backend, Choice
from .calls import BackwardCall, ForwardCall
from .kernels.arrays import as_array
from .kernels.gpu.launch import or_without_cooperation
from .kernels.places import place_of
from .kernels.problem import Mask, Statistics
from .replay import Recipe
from .results import Saved

ARRAYS = (
    "x",
    "out",
    "weight",
    "bias",
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "residual",
)
NO_GRADIENTS = dict.fromkeys(("dx", "dweight", "dbias", "dresidual"))


@or_without_cooperation
def run_forward(
    given: tuple[Any, ...], options: tuple[Any, ...], backend: Choice
) -> tuple[Any, Saved, Recipe | None]:
    """`given` holds the `ARRAYS`, and `options` the rest of `ForwardCall`'s arguments.

    The recipe's first temporary is the statistics, and its second the mask if its notes say so.
    """
    arrays = [
        None if a is None else as_array(a, name) for a, name in zip(given, ARRAYS, strict=True)
    ]
    x, out = arrays[0] or as_array(given[0], "x"), given[1]
    key, addresses = replay.identify(arrays, (options, tuple(map(type, options)), backend))
    writes = {
        "out": arrays[1],
        "num_batches_tracked": arrays[6] if options[0] is not False else None,
    }
    if recipe := replay.find(key):
        with place_of(x, arrays, writes) as place:
            results, temporaries = recipe.follow(place, addresses)
        layout, settings, masked, name = recipe.notes
        mask = Mask(temporaries[1]) if masked else None
        saved = Saved(x, Statistics(temporaries[0], layout), settings, mask, name)
        return results[0].native if results else out, saved, recipe

    call = ForwardCall(arrays, *options)
    candidates = backends.candidates(backend, x, call.outline())
    settings = call.settings(backend)
    with place_of(x, arrays, writes) as place:
        results = [] if call.out else [place.empty(call.layout.result)]
        statistics = Statistics.empty(place, call.layout)
        name, reserve = call.run(place, candidates, call.out or results[0], statistics)
        if _may_replay(name, candidates) and not call.counter_on_host:
            notes = call.layout, settings, reserve is not None, name
            recipe = replay.keep(key, place, addresses, results, notes)
    saved = Saved(x, statistics, settings, reserve, name)
    return results[0].native if results else out, saved, recipe


@or_without_cooperation
def run_backward(
    dy: Any, saved: Saved, out: Any, backend: Choice | None
) -> tuple[dict[str, Any], Recipe | None]:
    """The gradients by name, and a recipe whose notes name its results."""
    x, statistics, settings, reserve = saved._x, saved._statistics, saved._settings, saved._reserve
    incoming, dx = as_array(dy, "dy"), None if out is None else as_array(out, "out")
    x.locate("the forward's x")
    statistics.array.locate("saved")
    choice = settings.choice if backend is None else backend
    arrays = incoming, dx, x, statistics.array, reserve.bits if type(reserve) is Mask else None
    key, addresses = replay.identify(arrays, (settings, statistics.layout, choice))
    if recipe := replay.find(key):
        with place_of(x, arrays, {"out": dx}) as place:
            results, _ = recipe.follow(place, addresses)
        names = recipe.notes
    else:
        call = BackwardCall(incoming, dx, x, statistics, settings, reserve)
        candidates = backends.candidates(choice, x, call.outline())
        with place_of(x, arrays, {"out": dx}) as place:
            made = {name: place.empty(form) for name, form in call.result_forms().items()}
            names, results = list(made), list(made.values())
            if _may_replay(call.run(place, candidates, made), candidates):
                recipe = replay.keep(key, place, addresses, results, names)
    gradients = {**NO_GRADIENTS, "dx": out}
    for name, array in zip(names, results, strict=True):
        gradients[name] = array.native
    return gradients, recipe


def _may_replay(ran: str, candidates: list[Backend]) -> bool:
    """Not after a fallback: the first choice may take the next such call."""
    return ran == candidates[0].name and candidates[0].replayable
