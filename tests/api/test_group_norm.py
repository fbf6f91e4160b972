"""Group and instance norm. The parity properties draw the ordinary cases."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import BY_NAME
from nbnorm.testing.arrays.transfer import LAYOUTS, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import DTYPES, Runner, normal, varied


@pytest.fixture(params=LAYOUTS)
def lay_out(request):
    return LAYOUTS[request.param]


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 100, 35, 45), 4),
        ((2, 320, 5, 5), 32),  # groups that straddle vectors
        ((1, 960, 3, 3), 32),
        ((1, 4, 300, 301), 2),  # one sample in many parts
        ((300, 16), 8),  # many samples in one
        ((3, 5, 4, 3, 2), 5),
        ((2, 3000, 2), 1),
    ],
    ids=str,
)
def test_shapes(runner, lay_out, shape, groups):
    results = runner.check(Case.around(lay_out(varied(shape)), num_groups=groups))
    assert results["mean"].shape == results["invstd"].shape == (shape[0], groups)


@pytest.mark.parametrize(("shape", "groups"), [((301, 510), 30), ((3, 5002), 2)], ids=str)
@pytest.mark.parametrize(
    "fusion", [{}, {"activation": "silu"}, {"activation": "relu", "residual": True}], ids=str
)
def test_a_matrix_on_the_cpu(shape, groups, fusion):
    """In several parts, of which the last is short; and with groups of several strips."""
    x = (varied(shape, "float64") + 1e4).astype("float32")
    case = Case.around(x, num_groups=groups, **fusion)
    Runner(BY_NAME["cpu"]).check(case)
    Runner(BY_NAME["cpu"]).check(replace(case, weight=None, bias=None).off_the_kink())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(runner, dtype):
    runner.check(Case.around(varied((3, 6, 5), dtype), num_groups=2))


@pytest.mark.parametrize("dy_layout", LAYOUTS)
def test_the_results_are_laid_out_like_x(runner, lay_out, dy_layout):
    case = Case.around(lay_out(varied((4, 32, 24, 24))), num_groups=8)
    results = runner.check(replace(case, dy=LAYOUTS[dy_layout](np.ascontiguousarray(case.dy))))
    assert results["y"].strides == results["dx"].strides == case.x.strides


def test_neither_layout_is_copied(lay_out):
    x = lay_out(normal((4, 32, 64, 64)))
    out = np.empty_like(x)
    nbnorm.group_norm_backward(x, nbnorm.group_norm(x, 8, out=out)[1], out=out)
    tracemalloc.start()
    nbnorm.group_norm_backward(x, nbnorm.group_norm(x, 8, out=out)[1], out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_squares_past_the_range_of_float16():
    x = np.repeat(np.float16([512, -512]), 32).reshape(1, 4, 4, 4)
    assert (nbnorm.group_norm(x, 1)[0] == np.sign(x)).all()


def test_a_large_offset_that_differs_between_samples(runner, lay_out):
    x = normal((3, 4, 32, 32), float) + np.reshape([1e6, -1e4, 0], (3, 1, 1, 1))
    runner.check(Case.around(lay_out(x.astype("float32")), num_groups=2))


def test_a_constant_group_gives_exactly_the_bias(runner, lay_out):
    x, bias = np.full((2, 7, 100, 100), 3.3, "float16"), normal(7, "float16")
    arrays = lay_out(x), normal(7, "float16", 2), bias
    x, weight, on_device = map(runner.put, arrays)
    y, _ = nbnorm.group_norm(x, 1, weight, on_device, eps=1e-12)
    assert (to_host(y) == bias.reshape(7, 1, 1)).all()


@pytest.mark.gpu
def test_a_group_of_more_values_than_float32_can_count(lay_out):
    x = np.random.default_rng(0).random((1, 32, 1088, 1088), "float32")
    Runner(BY_NAME["cuda"]).check(Case.around(lay_out(x), num_groups=1))


def test_a_nan_stays_in_its_group(runner, lay_out):
    x = varied((2, 4, 5, 5))
    x[1, 2, 3, 3] = np.nan
    results = runner.check(Case.around(lay_out(x), num_groups=2))
    assert np.isnan(results["y"]).all((2, 3)).tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]
    assert np.isnan(results["dx"]).any((2, 3)).tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]


def test_a_weight_of_zero_still_has_a_gradient_through_its_group(runner):
    case = Case.around(varied((2, 4, 6)), num_groups=2)
    results = runner.check(replace(case, weight=np.float32([0, 1, 0, 0])))
    assert results["dx"][:, 0].all()
    assert not results["dx"][:, 2:].any()


@pytest.mark.parametrize("affine", [True, False])
def test_no_samples(affine):
    x, parameters = np.empty((0, 3, 10), "float32"), [normal(3)] * 2 * affine
    mean, var = np.zeros(3, "float32"), np.ones(3, "float32")
    for y, saved in (
        nbnorm.group_norm(x, 3, *parameters),
        nbnorm.instance_norm(x, *parameters, running_mean=mean, running_var=var),
    ):
        grads = nbnorm.group_norm_backward(x, saved)
        assert y.shape == grads.dx.shape == x.shape
        if affine:
            assert grads.dweight.tolist() == grads.dbias.tolist() == [0, 0, 0]
    assert (mean.tolist(), var.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_running_statistics_average_the_samples():
    x = np.array([[[1.0, 2, 3, 4]], [[10, 20, 30, 40]]])
    running = {"running_mean": np.zeros(1), "running_var": np.ones(1)}
    nbnorm.instance_norm(x, **running)
    assert np.concatenate([*running.values()]) == pytest.approx([1.375, 9.31667])
    y, saved = nbnorm.instance_norm(x, **running, training=False)
    assert y[0, 0, 0] == pytest.approx(-0.1229, abs=1e-4)
    dx = nbnorm.instance_norm_backward(np.ones_like(x), saved).dx
    assert dx == pytest.approx(np.full_like(x, 9.31668**-0.5))


def test_channels_on_the_last_axis():
    x = varied((3, 6, 4, 5))
    y, _ = nbnorm.group_norm(np.moveaxis(x, 1, -1).copy(), 2, channel_axis=-1)
    expected, _ = nbnorm.group_norm(LAYOUTS["nhwc"](x), 2)
    assert (np.moveaxis(y, -1, 1) == expected).all()


def test_samples_that_are_not_outermost_in_memory(runner):
    runner.check(Case.around(np.asfortranarray(varied((3, 6, 4, 5))), num_groups=2))


@pytest.mark.parametrize(
    ("shape", "groups", "options", "error", "message"),
    [
        ((1, 4, 1), 4, {}, ValueError, "more than one value per sample and group"),
        ((2, 4, 1), 4, {}, ValueError, "more than one value per sample and group"),
        ((2, 6, 3), 4, {}, ValueError, "num_groups must divide x's 6 channels"),
        ((2, 6, 3), 0, {}, ValueError, "num_groups must"),
        ((2, 6, 3), 2.0, {}, TypeError, "num_groups must"),
        ((2, 6, 3), 2, {"channel_axis": 0}, ValueError, "samples' axis"),
        ((2, 6, 3), 2, {"channel_axis": (1, 2)}, TypeError, "channel_axis must be one axis"),
        ((2, 6, 3), 2, {"weight": normal(2)}, ValueError, "weight must"),
    ],
)
def test_group_norm_refuses(shape, groups, options, error, message):
    out = np.zeros(shape, "float32")
    with pytest.raises(error, match=message):
        nbnorm.group_norm(normal(shape), groups, out=out, **options)
    assert not out.any()


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((4, 3), {}, ValueError, "3 or more axes"),
        ((4, 3, 1), {}, ValueError, "more than one value per sample and group"),
        ((4, 3, 2), {"momentum": None}, TypeError, "momentum must be a number"),
        ((4, 3, 2), {"training": False}, ValueError, "running_mean"),
    ],
)
def test_instance_norm_refuses(shape, options, error, message):
    with pytest.raises(error, match=message):
        nbnorm.instance_norm(normal(shape), **options)


def test_a_back_end_without_groups_refuses_so_that_a_tuple_falls_back():
    x = varied((2, 4, 3))
    with pytest.raises(nbnorm.BackendError, match="the cuda or the cpu back end"):
        nbnorm.group_norm(x, 2, backend="plain")
    _, saved = nbnorm.group_norm(x, 2, backend=("plain", "cpu"))
    assert saved.backend == "cpu"
    with pytest.raises(nbnorm.BackendError, match="the cuda or the cpu back end"):
        nbnorm.group_norm_backward(x, saved, backend="plain")


def test_torchs_running_statistics_count_the_write(torch):
    mean, var = torch.zeros(3), torch.ones(3)
    nbnorm.instance_norm(torch.randn(2, 3, 4), running_mean=mean, running_var=var)
    assert (mean._version, var._version) == (1, 1)
