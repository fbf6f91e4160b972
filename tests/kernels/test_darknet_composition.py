"""Darknet's kernels, one after another, are a batch norm: by float64's judgement and by cuDNN's."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbnorm
from nbnorm import kernels
from nbnorm.backends.darknet import DarknetBackend
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device, to_host
from nbnorm.testing.oracle.cases import Case
from nbnorm.testing.oracle.tolerances import ErrorBound

from ..simulator import Simulator, standing_in
from ..support import DTYPES, Runner, varied

shapes = st.tuples(
    st.integers(8, 20), st.integers(1, 9), st.sampled_from([(), (3,), (7, 7), (4, 8)])
).map(lambda drawn: (*drawn[:2], *drawn[2]))
layouts, seeds = st.sampled_from(list(LAYOUTS.values())), st.integers(0, 2**16)


def implementation(place):
    return Runner(DarknetBackend(on_host=place != "cuda"))


def in_darknets_order(case, move):
    """Nothing but the ten kernels and copies."""
    x, y, delta, scales, biases = map(move, (case.x, case.x, case.dy, case.weight, case.bias))
    x_norm, dweight, dbias = move(case.x), move(0 * case.weight), move(0 * case.bias)
    mean = kernels.fast_mean(x)
    variance = kernels.fast_variance(x, mean, ddof=0)
    kernels.normalize(x_norm, mean, variance)
    kernels.normalize(y, mean, variance)
    kernels.scale_bias(y, scales)
    kernels.add_bias(y, biases)
    kernels.backward_bias(dbias, delta)
    kernels.backward_scale(x_norm, delta, dweight)
    kernels.scale_bias(delta, scales)
    mean_delta = kernels.fast_mean_delta(delta, variance)
    variance_delta = kernels.fast_variance_delta(x, delta, mean, variance)
    kernels.normalize_delta(x, mean, variance, mean_delta, variance_delta, delta)
    results = {"y": y, "mean": mean, "dx": delta, "dweight": dweight, "dbias": dbias}
    return {name: to_host(array) for name, array in results.items()}


@pytest.mark.parametrize("rival", ["cpu", pytest.param("cudnn", marks=pytest.mark.cudnn)])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(shape=shapes, layout=layouts, dtype=st.sampled_from(["float32", "float64"]), seed=seeds)
def test_darknets_order_agrees_with_a_whole_batch_norm(rival, shape, layout, dtype, seed):
    case, on_host = Case.around(layout(varied(shape, dtype, seed)), seed + 1), rival == "cpu"
    ours = in_darknets_order(case, (lambda array: array.copy("K")) if on_host else to_device)
    theirs, bounds = case.run(rival, on_host), case.bars()
    for name, result in ours.items():
        bound = bounds[name]
        assert bound.worst(result) <= 1, name
        around_theirs = ErrorBound(
            theirs[name].astype(float).reshape(bound.exact.shape).copy(), bound.allowed
        )
        assert around_theirs.worst(result) <= 1, name


@pytest.mark.parametrize(
    ("place", "dtypes", "examples"),
    [
        ("cpu", DTYPES, 60),
        ("simulator", DTYPES, 8),
        pytest.param("cuda", ["float16", "float32"], 15, marks=pytest.mark.gpu),
    ],
)
def test_the_implementation_is_within_the_tolerance(place, dtypes, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(shapes, layouts, st.sampled_from(dtypes), st.booleans(), st.booleans(), seeds)
    def within_tolerance(shape, layout, dtype, training, far, seed):
        offset = far * {"float32": 1e6, "float64": 1e12}.get(dtype, 100)
        x = layout((varied(shape, "float64", seed) + offset).astype(dtype))
        with standing_in(Simulator()) if place == "simulator" else nullcontext():
            implementation(place).check(Case.around(x, seed + 1, training=training or far))

    within_tolerance()


@pytest.mark.parametrize(
    "options",
    [{"channel_axis": (1, 2)}, {"channel_axis": (0, 2)}, {"running_ddof": 0, "momentum": 1.0}],
)
def test_the_implementation_takes_batch_norms_options(options):
    implementation("cpu").check(Case.around(np.asfortranarray(varied((6, 5, 4))), **options))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("training", [True, False])
def test_the_implementation_on_constant_and_infinite_channels(training):
    x = varied((6, 3, 4))
    x[:, 0], x[2, 1, 3] = 12345.678, np.inf
    case = Case.around(x, training=training)
    y = implementation("cpu").check(case)["y"]
    assert np.all(y[:, 0] == case.bias[0]) == training


def test_the_implementation_without_parameters():
    implementation("cpu").check(Case(varied((6, 5, 4)), varied((6, 5, 4), seed=2)))


def test_the_implementation_counts_batches():
    layer = nbnorm.BatchNorm(1, momentum=None, backend=DarknetBackend(on_host=True))
    for batch_mean, running_mean in [(1, 1), (2, 1.5), (6, 3)]:
        _, saved = layer.forward(np.float32([[batch_mean - 1], [batch_mean + 1]]))
        assert (saved.backend, layer.running_mean[0]) == ("steps", running_mean)


def test_the_implementation_refuses_an_inexact_gradient():
    x, backend = varied((6, 5)), DarknetBackend(on_host=True)
    with pytest.raises(nbnorm.BackendError, match="exact for ddof=0 only"):
        nbnorm.batch_norm(x, ddof=1, backend=backend)
    _, saved = nbnorm.batch_norm(x, ddof=1, backend=(backend, "cpu"))
    assert saved.backend == "cpu"
    with pytest.raises(nbnorm.BackendError, match="exact for ddof=0 only"):
        nbnorm.batch_norm_backward(x, saved, backend=backend)
