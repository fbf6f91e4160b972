"""Kinds of input that have broken other batch norms. Those of streams are in test_streams.py."""

from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.testing.arrays.transfer import LAYOUTS, channels_last, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import DTYPES, normal, unaligned, varied


@pytest.fixture(params=LAYOUTS)
def lay_out(request):
    return LAYOUTS[request.param]


@pytest.mark.parametrize(
    ("shape", "offset", "dtype"),
    [
        ((8, 3, 16, 16), 1e4, "float32"),
        ((8, 3, 64, 64), 1e6, "float32"),
        ((8, 3, 64, 64), 1e13, "float64"),
    ],
)
def test_a_large_offset(runner, lay_out, shape, offset, dtype):
    runner.check(Case.around(lay_out((normal(shape, float) + offset).astype(dtype))))


def test_constant_channels_give_exactly_the_bias(runner, lay_out):
    x = np.empty((3, 5, 10, 10), np.float32)
    x[...] = np.reshape([100, -3.3, 1e10, 0, 12345.678], (5, 1, 1))
    case = Case.around(lay_out(x))
    assert (runner.check(case)["y"] == case.bias.reshape(5, 1, 1)).all()


@pytest.mark.parametrize("value", [np.nextafter(2.0**40, 0), -np.nextafter(1.0, 0)])
def test_a_float64_whose_low_word_is_all_ones(runner, lay_out, value):
    """All ones mark a partial result that has not arrived."""
    case = Case.around(lay_out(np.full((32, 4, 56, 56), value)))
    assert (runner.check(case)["y"] == case.bias.reshape(4, 1, 1)).all()


@pytest.mark.parametrize(("dtype", "bits"), [("float32", "int32"), ("float64", "int64")])
def test_a_nan_that_is_all_ones(runner, lay_out, dtype, bits):
    x = varied((32, 3, 56, 56), dtype)
    x[:, 1] = np.array(-1, bits).view(dtype)
    results = runner.check(Case.around(lay_out(x)))
    assert list(np.isfinite(results["dweight"])) == [True, False, True]


@pytest.mark.parametrize("where", [(0, 0, 0), (0, 0, 1), (7, 31, 5), (15, 63, 63)])
def test_an_outlier(runner, lay_out, where):
    x = normal((16, 4, 64, 64))
    x[where[0], :, where[1], where[2]] = 1e4
    runner.check(Case.around(lay_out(x)))


def test_sums_past_the_range_of_float16(runner, lay_out):
    case = Case.around(lay_out(normal((4, 2, 128, 128), "float16")))
    results = runner.check(replace(case, dy=np.full_like(case.x, 8)))
    assert (results["dbias"] == 524288).all()
    assert np.isfinite(results["dx"]).all()


def test_a_spread_of_1e15(runner, lay_out):
    runner.check(Case.around(lay_out(normal((8, 2, 32, 32)) * np.float32(1e15))))


@pytest.mark.parametrize(("spread", "eps"), [(1e18, 1e-5), (1e30, 1e-5), (1e-21, 0), (1e-30, 0)])
def test_a_variance_out_of_range_is_never_finite_and_wrong(runner, lay_out, spread, eps):
    case = Case.around(lay_out(normal((8, 2, 32, 32)) * np.float32(spread)), eps=eps)
    results = runner.run(case)
    for name, bound in case.bars().items():
        result = results[name].reshape(bound.exact.shape)
        assert ((bound.shares(result) <= 1) | ~np.isfinite(result)).all(), name
    if eps:
        assert not np.isinf(results["y"]).any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("array", ["x", "dy"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_nan_and_infinity_reach_one_channel(runner, lay_out, dtype, array, poison, training):
    case = Case.around(lay_out(varied((9, 5, 7, 7), dtype)), training=training)
    getattr(case, array)[3, 2, 0, 0] = poison
    results = runner.check(case)
    assert list(np.isfinite(results["dweight"])) == [True, True, False, True, True]


@pytest.mark.parametrize("shape", [(1, 4), (1, 4, 1, 1)])
def test_one_value_per_channel(runner, shape):
    mean, variance = runner.put(np.zeros(4)), runner.put(np.ones(4))
    with pytest.raises(ValueError, match="more than one value per channel"):
        nbnorm.batch_norm(runner.put(normal(shape)), running_mean=mean, running_var=variance)
    assert (mean == 0).all()
    assert (variance == 1).all()
    runner.check(Case.around(normal(shape), training=False))


def test_two_values_per_channel(runner, lay_out):
    runner.check(Case.around(lay_out(normal((1, 4, 2, 1)))))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(0, 5, 9), (4, 5, 0, 3), (4, 0, 3)])
def test_an_empty_tensor(runner, shape, training):
    case = Case.around(normal(shape), training=training)
    results = runner.run(case)
    assert results["y"].shape == results["dx"].shape == shape
    assert list(results["dweight"]) == list(results["dbias"]) == [0] * shape[1]
    assert (results["running_mean"] == case.running_mean).all()
    assert (results["running_var"] == case.running_var).all()


@pytest.mark.parametrize(
    ("shape", "training"),
    [
        ((65536, 1, 1, 1), False),
        ((140000, 1), True),
        ((880802, 1, 2), True),
        ((2, 70000), True),
        ((2, 70000, 17), True),
        ((2, 70000, 17), False),
        ((70000, 2, 33), True),
        ((2, 2, 70000, 1), True),
    ],
)
def test_an_axis_past_a_grid_limit(runner, lay_out, shape, training):
    runner.check(Case.around(lay_out(normal(shape)), training=training))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(cupy):
    for last in (False, True):  # one after the other, since each takes over 20 GB
        check_more_than_2_to_the_31_elements(cupy, last)


def check_more_than_2_to_the_31_elements(cupy, last):
    """69 copies of one sample and a different last one: two samples give the exact answer."""
    shape = (70, 32, 100, 100, 100)
    x, dy = (cupy.empty((70, 10**6, 32) if last else (70, 32, 10**6), "float16") for _ in range(2))
    if last:
        x, dy = (array.transpose(0, 2, 1) for array in (x, dy))
    pair = varied((2, 32, 1000), "float16"), normal((2, 32, 1000), "float16", seed=2)
    for array, samples in zip((x, dy), pair, strict=True):
        samples = cupy.tile(cupy.asarray(samples), 1000)
        array[:69], array[69] = samples[0], samples[1]
    small = Case(*(np.repeat(samples, [69, 1], 0) for samples in pair), normal(32), normal(32))
    y, saved = nbnorm.batch_norm(
        x.reshape(shape), cupy.asarray(small.weight), cupy.asarray(small.bias)
    )
    gradients = nbnorm.batch_norm_backward(dy.reshape(shape), saved)
    bounds = small.bars()
    for name, result in {"y": y, "dx": gradients.dx}.items():
        result = result.reshape(70, 32, 1000, 1000)
        assert (result[69] == result[69, :, :1]).all()
        assert bounds[name].worst(result[:, :, -1].get()) <= 1
    for name in ("dweight", "dbias"):
        assert bounds[name].worst(getattr(gradients, name).get() / np.float32(1000)) <= 1
    del x, dy, y, saved, gradients, array, result
    cupy.get_default_memory_pool().free_all_blocks()


VIEWS = {
    "nchw": lambda a: a,
    "nhwc": channels_last,
    "sliced": lambda a: np.repeat(a, 2, axis=2)[:, :, ::2],
    "some channels": lambda a: channels_last(np.concatenate([a, a], 1))[:, : a.shape[1]],
    "reversed": lambda a: a[::-1, :, :, ::-1].copy()[::-1, :, :, ::-1],
    "transposed": lambda a: a.swapaxes(2, 3).copy().swapaxes(2, 3),
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "unaligned nhwc": lambda a: unaligned(channels_last(a)),
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :, :1], a.shape),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("x_view", VIEWS)
def test_views(runner, x_view, dtype):
    case = Case.around(varied((6, 8, 4, 10), dtype))
    x = VIEWS[x_view](case.x)
    for dy_view in VIEWS.values():
        results = runner.check(replace(case, x=x, dy=dy_view(case.dy)))
        if x_view != "broadcast":
            assert results["y"].strides == results["dx"].strides == np.empty_like(x).strides


def test_the_backward_of_inference(runner):
    ones = np.ones((3, 2, 4), np.float32)
    case = Case(normal(ones.shape), ones, np.full(2, 2.0), None, np.zeros(2), np.full(2, 4.0))
    dx = runner.check(replace(case, options={"training": False}))["dx"]
    assert dx == pytest.approx(0.99999875, abs=1.2e-7)


def test_a_worked_example(runner):
    x = np.float32([[1], [2], [3], [4]])
    results = runner.run(
        Case(x, np.float32([[1], [0], [0], [0]]), None, None, np.zeros(1), np.ones(1))
    )
    assert results["y"].ravel() == pytest.approx(
        [-1.341635, -0.447212, 0.447212, 1.341635], abs=1e-6
    )
    assert results["dx"].ravel() == pytest.approx(
        [0.268330, -0.357768, -0.089443, 0.178882], abs=1e-6
    )
    assert results["running_var"] == pytest.approx(1.066667, abs=1e-6)


def test_running_statistics_that_are_too_short(runner):
    x, mean, variance = map(runner.put, (normal((2, 4, 1, 1)), np.zeros(1), np.ones(1)))
    with pytest.raises(ValueError, match="running_mean must have one value for each of x's 4"):
        nbnorm.batch_norm(x, running_mean=mean, running_var=variance)
    assert to_host(mean) == 0


@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_no_gradient_piles_up(runner, lay_out, absent):
    for step in range(3):
        case = Case.around(lay_out(varied((4, 3, 5, 5), seed=step)), seed=step + 5)
        results = runner.check(replace(case, **dict.fromkeys(absent)))
        assert [name for name in ("weight", "bias") if f"d{name}" not in results] == list(absent)
