"""Batch norm inside a depthwise convolution, in the simulator and on a GPU, against float64."""

from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import CudaBackend
from nbnorm.kernels.convolution import ACTIVATIONS, DTYPES
from nbnorm.kernels.gpu.policy import Policy
from nbnorm.testing.arrays.transfer import channels_last, to_host
from nbnorm.testing.oracle.cases import Case

from ..simulator import Simulator
from ..support import Runner, assert_same_bits, combinations, normal, unaligned, varied

STENCILS = [(3, 1), (3, 2), (5, 1), (5, 2)]
SHAPES = [(3, 4, 5, 9), (2, 3, 1, 1), (5, 2, 6, 2), (1, 2, 11, 17), (2, 1, 1, 8), (7, 6, 2, 1)]
SHAPE = 3, 4, 6, 7


@pytest.fixture(params=[Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def make(request):
    return request.param


@pytest.fixture
def runner(make):
    return Runner(make(Policy(threads=32)))


def case_of(x, stencil=(3, 1), activation="relu6"):
    return Case.around(channels_last(x), depthwise=stencil, activation=activation)


@pytest.mark.parametrize("stencil", STENCILS, ids=str)
@pytest.mark.parametrize(
    ("shape", "activation", "dtype"), combinations(SHAPES, ACTIVATIONS, DTYPES)
)
def test_results(runner, stencil, shape, activation, dtype):
    runner.check(case_of(varied(shape, dtype), stencil, activation))


@pytest.mark.parametrize("stencil", STENCILS, ids=str)
@pytest.mark.parametrize("blocks", [1, 3, 40])
def test_bands_may_begin_and_end_anywhere(make, stencil, blocks):
    case = case_of(varied((5, 2, 7, 10), "float16"), stencil, "silu")
    Runner(make(Policy(threads=8, blocks=blocks))).check(case)


def test_the_reference_is_torchs_convolution(torch):
    case = case_of(varied((2, 3, 7, 10), "float64"), (5, 2), "hardswish")
    names = "x", "filters", "weight", "bias"
    x, filters, weight, bias = given = [
        torch.tensor(getattr(case, name)).requires_grad_() for name in names
    ]
    functional = torch.nn.functional
    z = functional.batch_norm(x, None, None, weight, bias, True)
    y = functional.conv2d(functional.hardswish(z), filters, None, 2, 2, 1, 3)
    gradients = torch.autograd.grad(y, given, torch.tensor(case.dy))
    for name, theirs in zip(["y", *(f"d{n}" for n in names)], [y, *gradients], strict=True):
        exact = case.bars()[name].exact
        np.testing.assert_allclose(exact.ravel(), theirs.detach().numpy().ravel(), atol=1e-11)


def test_the_padding_is_zero_after_the_activation(runner):
    x, filters = (
        channels_last(np.full((2, 1, 3, 3), 7, "float32")),
        np.ones((1, 1, 3, 3), "float32"),
    )
    arrays = map(runner.put, (x, filters, np.ones(1), np.full(1, 2.0)))
    y, _ = nbnorm.batch_norm_depthwise(*arrays, activation="relu", backend=runner.backend)
    assert to_host(y)[1, 0].tolist() == [[8, 12, 8], [12, 18, 12], [8, 12, 8]]


@pytest.mark.parametrize("stencil", STENCILS, ids=str)
def test_an_offset_of_a_million(runner, stencil):
    runner.check(case_of(normal(SHAPE) + np.float32(1e6), stencil))


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_dy_that_is_not_finite_stops_at_units_that_are_off(runner, activation, value):
    x = normal(SHAPE)
    x[1, :, :3, :3] = -50
    case = case_of(x, activation=activation)
    case = replace(case, weight=np.full(4, 2, "float32"), bias=np.zeros(4, "float32"))
    case = case.off_the_kink()
    case.dy[1, 2, 1, 1] = value
    results = runner.check(case)
    assert all(np.isfinite(results[name]).all() for name in ("dx", "dweight", "dbias"))
    assert np.isfinite(results["dfilters"]).all(axis=(1, 2, 3)).tolist() == [1, 1, 0, 1]


def test_a_nan_stays_in_its_channel(runner):
    case = case_of(varied(SHAPE, "float16"), (5, 2), "silu")
    case.x[2, 1, 5, 6] = np.nan
    assert np.isnan(runner.check(case)["y"]).all(axis=(0, 2, 3)).tolist() == [0, 1, 0, 0]


def test_the_same_bits_each_time(runner):
    case = case_of(varied(SHAPE, "float16"), (3, 2), "silu")
    assert_same_bits(runner.run(case), runner.run(case))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_filters_of_another_dtype(runner, dtype):
    case = case_of(varied(SHAPE, "float16"))
    assert (
        runner.check(replace(case, filters=case.filters.astype(dtype)))["dfilters"].dtype == dtype
    )


def test_views(runner):
    case = case_of(varied(SHAPE, "float16"), (3, 2))
    runner.check(replace(case, x=unaligned(case.x), dy=np.ascontiguousarray(case.dy)))
    wider = channels_last(np.concatenate([case.x, case.x], axis=1))
    runner.check(replace(case, x=wider[:, :4], filters=np.asfortranarray(case.filters)))


def test_channels_on_the_last_axis(runner):
    case = case_of(varied(SHAPE), (5, 2), None)
    x, dy = (runner.put(np.moveaxis(each, 1, -1)) for each in (case.x, case.dy))
    options = {"stride": (2, 2), "channel_axis": -1, "backend": runner.backend}
    filters, weight, bias = map(runner.put, (case.filters, case.weight, case.bias))
    y, saved = nbnorm.batch_norm_depthwise(x, filters, weight, bias, **options)
    filters[...] = 0  # `saved` owns all but x
    dx, expected = nbnorm.batch_norm_depthwise_backward(dy, saved).dx, runner.run(case)
    results = {"y": np.moveaxis(to_host(y), -1, 1), "dx": np.moveaxis(to_host(dx), -1, 1)}
    assert_same_bits(results, {name: expected[name] for name in results})


def test_an_empty_batch(runner):
    case = case_of(np.zeros((0, 4, 5, 5), "float32"), (3, 2))
    results = runner.run(case)
    assert results["y"].shape == (0, 4, 3, 3)
    assert not results["dfilters"].any()
    assert np.array_equal(results["running_var"], case.running_var)


REFUSED = {
    "x must be channels-last": {"x": normal(SHAPE)},
    "with 4 axes": {"x": normal((3, 4))},
    "got float64": {"x": channels_last(normal(SHAPE, "float64"))},
    "3x3 or 5x5, got 7x7": {"filters": normal((4, 1, 7, 7))},
    "3x3 or 5x5, got 3x5": {"filters": normal((4, 1, 3, 5))},
    "stride must be 1 or 2": {"stride": 3},
    "the same along both axes": {"stride": (1, 2)},
    "got 'mish'": {"activation": "mish"},
    "needs a GPU": {"backend": "cpu"},
}
BAD = {
    r"shape \(4, 1, K, K\)": (ValueError, {"filters": normal((4, 4, 3, 3))}),
    "activation must be one of": (ValueError, {"activation": "foo"}),
    "stride must be at least 1": (ValueError, {"stride": 0}),
    "channel_axis must be 1 or -1": (ValueError, {"x": normal((3, 4, 4, 4)), "channel_axis": 2}),
    "filters must be an array": (TypeError, {"filters": None}),
    "filters must be .*, got int64": (TypeError, {"filters": np.ones((4, 1, 3, 3), "int64")}),
    "momentum must be a number": (TypeError, {"momentum": None}),
}


@pytest.mark.parametrize("message", [*REFUSED, *BAD])
def test_a_refusal_names_its_cause_and_writes_nothing(message):
    error, changes = BAD.get(message) or (nbnorm.BackendError, REFUSED[message])
    running = {"running_mean": np.zeros(4), "running_var": np.ones(4)}
    usual = {"x": channels_last(normal(SHAPE)), "filters": normal((4, 1, 3, 3))}
    with pytest.raises(error, match=message):
        nbnorm.batch_norm_depthwise(**{**usual, **running, "backend": Simulator(), **changes})
    assert [each.tolist() for each in running.values()] == [[0] * 4, [1] * 4]


def test_each_backward_takes_only_its_own_saved():
    x = channels_last(normal(SHAPE))
    _, fused = nbnorm.batch_norm_depthwise(x, normal((4, 1, 3, 3)), stride=2, backend=Simulator())
    with pytest.raises(ValueError, match="got batch_norm_depthwise's"):
        nbnorm.batch_norm_backward(x, fused)
    with pytest.raises(ValueError, match="a norm with no convolution"):
        nbnorm.batch_norm_depthwise_backward(x, nbnorm.batch_norm(x)[1])
    with pytest.raises(ValueError, match=r"dy must have y's shape, \(3, 4, 3, 4\)"):
        nbnorm.batch_norm_depthwise_backward(x, fused)


@pytest.mark.gpu
@pytest.mark.parametrize("stencil", STENCILS, ids=str)
@pytest.mark.parametrize("shape", [(8, 24, 57, 55), (3000, 2, 7, 7), (1, 6, 3, 9001)], ids=str)
def test_layers_of_a_real_size(shape, stencil):
    Runner(CudaBackend()).check(case_of(varied(shape, "float16"), stencil, "silu"))


@pytest.mark.gpu
def test_more_than_two_billion_values(cupy):
    """Samples that are all alike have the statistics of one, and so its y and dx."""
    case = case_of(varied((1, 64, 64, 64), "float16"), (3, 2))
    x, dy = (
        cupy.tile(cupy.asarray(np.moveaxis(each, 1, -1)), (8200, 1, 1, 1))
        for each in (case.x, case.dy)
    )
    parameters = map(cupy.asarray, (case.filters, case.weight, case.bias))
    options = {"stride": 2, "activation": "relu6", "channel_axis": -1}
    y, saved = nbnorm.batch_norm_depthwise(x, *parameters, **options)
    last = {"y": y[-1:].get(), "dx": nbnorm.batch_norm_depthwise_backward(dy, saved).dx[-1:].get()}
    del x, dy, y, saved
    cupy.get_default_memory_pool().free_all_blocks()
    assert all(case.bars()[name].worst(np.moveaxis(last[name], -1, 1)) <= 1 for name in last)


@pytest.mark.cudnn
@pytest.mark.parametrize("stencil", STENCILS, ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_it_is_closer_to_float64_than_cudnns_separate_calls(stencil, dtype):
    case = case_of(varied((8, 32, 14, 14), dtype), stencil, "silu")
    ours, theirs = (case.run(backend, on_host=False) for backend in ("cuda", "cudnn"))
    for name in "y", "dx", "dweight", "dbias":
        exact = case.bars()[name].exact.ravel()
        errors = [
            np.linalg.norm(each[name].astype(float).ravel() - exact) for each in (ours, theirs)
        ]
        assert errors[0] < errors[1] < 0.02 * np.linalg.norm(exact)
