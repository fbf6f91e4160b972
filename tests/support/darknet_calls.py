"""Arguments for Darknet's ten functions, and a call of one on the CPU, the simulator or a GPU."""

from contextlib import nullcontext

import numpy as np

from nbnorm import kernels
from nbnorm.testing.arrays.transfer import to_device, to_host
from nbnorm.testing.plain.formulas import SIGNATURES

from ..simulator import Simulator, standing_in
from . import normal, varied
from .plans import FORCED


def argument_names(kernel):
    return list(SIGNATURES[kernel].inputs)


def written_by(kernel):
    """The argument that the tuned function changes, or None if it returns its result."""
    return SIGNATURES[kernel].written if SIGNATURES[kernel].updates else None


def arguments(shape=(5, 3, 4, 6), dtype="float32", parameters="float32", offset=0, seed=1):
    random = np.random.default_rng(seed)
    x = (varied(shape, "float64", seed) + offset).astype(dtype)
    arrays = {
        "x": x,
        "x_norm": normal(shape, dtype, seed + 1),
        "delta": varied(shape, dtype, seed + 2),
    }
    for kernel in SIGNATURES:
        for name in argument_names(kernel):
            arrays.setdefault(name, random.standard_normal(shape[1]).astype(parameters))
    arrays["variance"] = random.uniform(0.01, 9, shape[1]).astype(parameters)
    arrays["mean"] = (offset + random.standard_normal(shape[1])).astype(parameters)
    return arrays


def run(place, kernel, arrays, **options):
    """What the kernel wrote, on the host. It must have left its other arguments alone."""
    names, target = argument_names(kernel), written_by(kernel)
    before = {name: arrays[name].tobytes() for name in names}
    move = to_device if place == "cuda" else lambda array: array
    moved = {name: move(arrays[name]) for name in names}
    if "out" in options:
        options["out"] = move(options["out"])
    with standing_in(Simulator(FORCED)) if place == "simulator" else nullcontext():
        result = getattr(kernels, kernel)(*moved.values(), **options)
    assert not [n for n in names if n != target and to_host(moved[n]).tobytes() != before[n]]
    assert (result is None) == (target is not None)
    assert options.get("out", result) is result
    return to_host(result if target is None else moved[target])
