"""What many tests need."""

import os
import subprocess
import sys
from itertools import cycle, islice, product
from pathlib import Path

import hypothesis
import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np

from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.pipeline import runner
from nbnorm.testing.arrays.transfer import to_device

ROOT = Path(__file__).parents[2]
DTYPES = list(FLOATS)


def long_run():
    """Whether pytest was given `--hypothesis-profile=long`. Without it, slow sweeps are sampled."""
    return hypothesis.settings().max_examples > 1000


def combinations(*lists):
    """All of them in a long run. Otherwise the fewest in which each value occurs."""
    if long_run():
        return list(product(*lists))
    return list(islice(zip(*map(cycle, lists), strict=False), max(map(len, lists))))


class Runner:
    def __init__(self, backend):
        self.backend = backend

    def put(self, host):
        """A copy of a dense array, where the back end takes it."""
        return host.copy("K") if self.backend.on_host else to_device(host)

    def run(self, case, **options):
        return case.run(self.backend, self.backend.on_host, **options)

    def check(self, case, **options):
        results = self.run(case, **options)
        assert_within_tolerance(case, results)
        return results


def worst_shares(bounds, results):
    """For each result, its largest error as a share of what is allowed: above 1 is wrong."""
    return {name: bound.worst(results[name]) for name, bound in bounds.items()}


def assert_within_tolerance(case, results, slack=1):
    shares = worst_shares(case.bars(), results)
    assert not {name: share for name, share in shares.items() if share > slack}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert not [name for name in first if first[name].tobytes() != second[name].tobytes()]


def normal(shape, dtype="float32", seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def varied(shape, dtype="float32", seed=1):
    """Channels that differ in offset and spread, so that mixing two up shows."""
    random = np.random.default_rng(seed)
    per_channel = (shape[1],) + (1,) * (len(shape) - 2)
    x = random.standard_normal(shape) * random.uniform(0.5, 3, per_channel)
    return (x + 3 * random.standard_normal(per_channel)).astype(dtype)


def unaligned(x):
    """The same values and strides, one element past a 16-byte boundary."""
    buffer = np.empty(x.nbytes + 32, np.uint8)
    moved = np.ndarray(x.shape, x.dtype, buffer, -buffer.ctypes.data % 16 + x.itemsize, x.strides)
    moved[...] = x
    return moved


def forget_plans():
    """So that this thread's next calls are checked and planned afresh."""
    runner._CACHE.plans.clear()
    if launches := sys.modules.get("nbnorm.torch.ops.launches"):
        launches._CACHE.plans.clear()


def python(*arguments, cwd=ROOT, **environment):
    """Run a new interpreter on this checkout."""
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
