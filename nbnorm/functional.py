"""`batch_norm` and its backward."""

from __future__ import annotations

from typing import Any

from . import backends, replay
from .backends import Choice
from .calls import BackwardCall, ForwardCall
from .kernels.arrays import as_array
from .kernels.places import place_of
from .kernels.problem import Mask, Statistics
from .results import Gradients, Saved

_NAMES = (
    "x",
    "out",
    "weight",
    "bias",
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "residual",
)


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float | None = 0.1,
    num_batches_tracked: Any = None,
    eps: float = 1e-5,
    channel_axis: int | tuple[int, ...] = 1,
    ddof: int = 0,
    running_ddof: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.1,
    residual: Any = None,
    out: Any = None,
    backend: Choice = "auto",
) -> tuple[Any, Saved]:
    """y = activation(weight * (x - mean) * invstd + bias + residual). Returns y and a `Saved`.

    Args:
        x: a NumPy, CuPy, torch or other CUDA array of floats, with two or more axes.
        weight, bias: one value per channel, in any shape and float dtype, or None.
        running_mean, running_var: likewise. Training updates them in place; inference needs them.
        training: normalize with the batch's statistics, rather than with the running ones.
        momentum: the weight of this batch in the running statistics; None for the plain average
            of the `num_batches_tracked` batches so far and this one.
        num_batches_tracked: an int64 array of one element, which training counts up.
        eps: added to the variance, inside the root.
        channel_axis: the axis or axes that keep their own statistics.
        ddof, running_ddof: the normalizing and the running variance divide by the count less this.
        activation: None, "relu", "leaky_relu", "silu" or "mish".
        negative_slope: leaky ReLU's slope below 0.
        residual: an array like x. It goes with no activation, ReLU or leaky ReLU.
        out: where y goes. It may be x itself.
        backend: "auto", "cuda", "cudnn", "cpu", an `nbnorm.cudnn.Backend`, or a tuple of those
            to try in order.

    Raises:
        ValueError, TypeError: a bad argument. Nothing has been written.
        BackendError: no back end asked for is present and takes the problem.
    """
    given = x, out, weight, bias, running_mean, running_var, num_batches_tracked, residual
    arrays = [
        None if a is None else as_array(a, name) for a, name in zip(given, _NAMES, strict=True)
    ]
    source = arrays[0] or as_array(x, "x")
    options = training, momentum, eps, channel_axis, ddof, running_ddof, activation, negative_slope
    key, addresses = replay.identify(arrays, (options, tuple(map(type, options)), backend))
    if recipe := replay.find(key):
        with place_of(source) as place:
            results, temporaries = recipe.follow(place, addresses)
        layout, settings, masked = recipe.notes
        mask = Mask(temporaries[1]) if masked else None
        saved = Saved(source, Statistics(temporaries[0], layout), settings, mask, "cuda")
        return results[0].native if results else out, saved

    call = ForwardCall(arrays, *options)
    candidates = backends.candidates(backend, source)
    settings = call.settings(backend)
    with place_of(source) as place:
        results = [] if call.out else [place.empty(call.layout.result)]
        statistics = Statistics.empty(place, call.layout)
        name, reserve = call.run(place, candidates, call.out or results[0], statistics)
        if name == candidates[0].name == "cuda" and not call.counter_on_host:
            notes = call.layout, settings, reserve is not None
            replay.keep(key, place, addresses, results, notes)
    return results[0].native if results else out, Saved(source, statistics, settings, reserve, name)


def batch_norm_backward(
    dy: Any, saved: Saved, *, out: Any = None, backend: Choice | None = None
) -> Gradients:
    """The exact gradients of the forward that made `saved`, which may be used again.

    Args:
        dy: the gradient of y, with x's shape and dtype and any strides.
        saved: from `batch_norm` or `Saved.from_statistics`. x must not have changed since.
        out: where dx goes. It may be dy itself.
        backend: as for `batch_norm`; by default, what the forward was given.
    """
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must be batch_norm's second result, got {type(saved).__name__}")
    x, statistics, settings, reserve = saved._x, saved._statistics, saved._settings, saved._reserve
    incoming, dx = as_array(dy, "dy"), None if out is None else as_array(out, "out")
    choice = settings.choice if backend is None else backend
    arrays = incoming, dx, x, statistics.array, reserve.bits if type(reserve) is Mask else None
    key, addresses = replay.identify(arrays, (settings, statistics.layout, choice))
    if recipe := replay.find(key):
        with place_of(x) as place:
            results, _ = recipe.follow(place, addresses)
        names = recipe.notes
    else:
        call = BackwardCall(incoming, dx, x, statistics, settings, reserve)
        candidates = backends.candidates(choice, x)
        with place_of(x) as place:
            made = {name: place.empty(form) for name, form in call.result_forms().items()}
            names, results = list(made), list(made.values())
            if call.run(place, candidates, made) == candidates[0].name == "cuda":
                replay.keep(key, place, addresses, results, names)
    gradients = {"dx": out, "dweight": None, "dbias": None, "dresidual": None}
    for name, array in zip(names, results, strict=True):
        gradients[name] = array.native
    return Gradients(**gradients)
