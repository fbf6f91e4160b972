"""Activations and residuals, on each of our back ends."""

from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.formulas import activations
from nbnorm.kernels.gpu.block.geometry import VECTOR_BYTES
from nbnorm.testing import reference
from nbnorm.testing.arrays.transfer import LAYOUTS, to_host
from nbnorm.testing.oracle import rounding
from nbnorm.testing.oracle.cases import Case

from ..support import DTYPES, assert_same_bits, normal, unaligned, varied

ACTIVATIONS = activations.NAMES
FUSIONS = [{"activation": name} for name in ACTIVATIONS]
FUSIONS += [{"activation": name, "residual": True} for name in (None, *reference.PIECEWISE_LINEAR)]
SHAPES = [(37, 5), (9, 58, 7, 7), (5, 3, 13, 13), (16, 24, 28, 28)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fusion", FUSIONS, ids=str)
def test_every_fusion(runner, fusion, layout):
    for shape in SHAPES:
        for training in (True, False):
            x = LAYOUTS[layout](varied(shape))
            results = runner.check(Case.around(x, **fusion, negative_slope=0.3, training=training))
            assert ("dresidual" in results) == ("residual" in fusion)
            assert results.get("dresidual", x).strides == x.strides


@pytest.mark.parametrize(
    "fusion", [{"activation": "mish"}, {"activation": "leaky_relu", "residual": True}], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(runner, dtype, fusion):
    runner.check(Case.around(varied((6, 5, 8, 8), dtype), **fusion))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_whole_range_of_an_activation(runner, activation):
    z = np.float32([-1e30, -1e4, *np.linspace(-110, 110, 2201), 1e4, 1e30]).reshape(-1, 1)
    options = {"training": False, "eps": 0, "activation": activation}
    case = Case(z, np.ones_like(z), None, None, np.zeros(1), np.ones(1), options)
    results, exact = runner.check(case), case.forward()
    # These two subtract or truncate on their way to 0, so there only the absolute error is small.
    floor = 1e-6 if activation in ("gelu", "hardswish") else 1e-30
    assert results["y"] == pytest.approx(exact.y, rel=2e-5, abs=floor)
    assert results["dx"] == pytest.approx(exact.activation_slope, abs=2e-6)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@pytest.mark.parametrize("residual", [False, True])
def test_relu_hides_no_nan_in_x(runner, residual, poison, training):
    case = Case.around(varied((9, 5, 7, 7)), 0, residual, activation="relu", training=training)
    blocked = np.unravel_index(case.forward().z[:, 2].argmin(), (9, 7, 7))
    case.x[:, 2][blocked] = poison
    results = runner.check(case)
    assert list(np.isfinite(results["dweight"])) == [True, True, False, True, True]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "norm", [{}, {"training": False}, {"num_groups": 2}, {"num_groups": 6}], ids=str
)
@pytest.mark.parametrize(
    ("activation", "residual", "is_off"),
    [
        ("relu", False, lambda z: z < -0.01),
        ("relu", True, lambda z: z < -0.01),
        ("relu6", False, lambda z: abs(z - 3) > 3.01),
        ("hardswish", False, lambda z: z < -3.01),
    ],
    ids=["relu", "add+relu", "relu6", "hardswish"],
)
def test_any_dy_stops_at_a_unit_that_is_off(runner, activation, residual, is_off, norm, layout):
    x = LAYOUTS[layout](varied((9, 6, 7, 7)))
    case = Case.around(x, residual=residual, activation=activation, **norm)
    case = replace(case, weight=np.full(6, 4, np.float32)).off_the_kink()
    expected, off = runner.check(case), is_off(case.forward().z).reshape(x.shape)
    assert off.any()
    case.dy[off] = np.resize([np.inf, np.nan, -np.inf], off.sum())
    assert_same_bits(runner.check(case), expected)


@pytest.mark.parametrize("fusion", FUSIONS, ids=str)
def test_a_nan_in_dy_passes_a_unit_that_is_on(runner, fusion):
    case = Case.around(varied((9, 5, 7, 7)), **fusion)
    on = np.unravel_index(abs(case.forward().z[:, 2] - 1).argmin(), (9, 7, 7))
    case.dy[:, 2][on] = np.nan
    assert list(np.isfinite(runner.check(case)["dbias"])) == [True, True, False, True, True]


def test_a_residual_in_any_layout_and_an_output_that_changes_later(runner):
    case = Case.around(varied((6, 8, 4, 10)), residual=True, activation="relu")
    for view in (np.asfortranarray, unaligned):
        runner.check(replace(case, residual=view(case.residual)))
    x, dy, weight, bias, residual = map(
        runner.put, (case.x, case.dy, case.weight, case.bias, case.residual)
    )
    y, saved = nbnorm.batch_norm(x, weight, bias, residual=residual, activation="relu")
    y[...] = residual[...] = 0
    assert case.bars()["dx"].worst(to_host(nbnorm.batch_norm_backward(dy, saved).dx)) <= 1


def test_bad_arguments():
    x = normal((4, 3))
    with pytest.raises(ValueError, match=r"activation must be one of.*'mish'.*got 'tanh'"):
        nbnorm.batch_norm(x, activation="tanh")
    with pytest.raises(ValueError, match="with a residual, got 'silu'"):
        nbnorm.batch_norm(x, activation="silu", residual=x)
    with pytest.raises(ValueError, match="negative_slope must be finite"):
        nbnorm.batch_norm(x, activation="leaky_relu", negative_slope=np.nan)
    with pytest.raises(ValueError, match="residual must have x's shape"):
        nbnorm.batch_norm(x, residual=x[:1])
    with pytest.raises(ValueError, match="out must not overlap residual"):
        nbnorm.batch_norm(x.copy(), residual=x, out=x)
    frozen = {"running_mean": np.zeros(3), "running_var": np.ones(3), "training": False}
    _, saved = nbnorm.batch_norm(x, **frozen, activation="relu", out=x)
    with pytest.raises(ValueError, match="out=x overwrote"):
        nbnorm.batch_norm_backward(x, saved)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_agrees_with_pytorch(torch, activation):
    z = (torch.arange(-150, 151, dtype=torch.float64) / 10).requires_grad_()  # with the kinks
    options = {"negative_slope": 0.1} if activation == "leaky_relu" else {}
    y = getattr(torch.nn.functional, activation)(z, **options)
    value, slope = reference.activate(z.detach().numpy(), activation, 0.1)
    assert value == pytest.approx(y.detach().numpy(), abs=1e-13)
    assert slope == pytest.approx(torch.autograd.grad(y.sum(), z)[0].numpy(), abs=1e-13)


@pytest.mark.parametrize("activation", reference.SMOOTH | reference.CLAMPED)
def test_the_tolerance_bounds_an_activations_derivatives(activation):
    z, step = np.linspace(-50, 50, 100001, retstep=True)
    _, slope = reference.activate(z, activation, 0.1)
    assert np.abs(slope).max() <= rounding.STEEPEST[activation]
    changes = np.abs(np.diff(slope))
    assert changes.max() <= 1
    assert z[:-1][changes >= step] == pytest.approx(reference.KINKS.get(activation, ()), abs=0.002)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", reference.KINKS)
def test_the_slope_at_a_kink(runner, activation, dtype):
    z = np.array(reference.KINKS[activation], dtype).reshape(-1, 1)
    options = {"training": False, "eps": 0, "activation": activation}
    case = Case(z, np.ones_like(z), None, None, np.zeros(1), np.ones(1), options)
    assert runner.check(case)["dx"] == pytest.approx(case.forward().activation_slope, abs=1e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_activation_hides_a_nan_in_float64_or_loses_its_precision(runner, activation):
    x = varied((9, 5, 7, 7), "float64")
    x[0, 2, 0, 0] = np.nan
    case = Case.around(x, activation=activation)
    results = runner.check(replace(case, weight=4 * case.weight))
    assert list(np.isnan(results["y"]).all((0, 2, 3))) == [False, False, True, False, False]


def test_the_mask_has_a_bit_for_each_element_of_every_dtype():
    assert all(VECTOR_BYTES // dtype.itemsize <= 8 for dtype in FLOATS.values())
