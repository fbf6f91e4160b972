"""The reference is right, and the tolerance can be missed."""

from fractions import Fraction

import numpy as np
import pytest

from nbnorm.testing import reference
from nbnorm.testing.oracle.cases import Case
from nbnorm.testing.oracle.tolerances import ErrorBound

from ..support import normal, varied


@pytest.mark.parametrize("training", [True, False])
def test_it_agrees_with_pytorch(torch, training):
    case = Case.around(varied((5, 3, 4, 2), "float64"), training=training)
    x, dy, weight, bias, mean, variance = (torch.tensor(a) for a in list(vars(case).values())[:6])
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    y = torch.nn.functional.batch_norm(x, mean, variance, weight, bias, training)
    theirs = dict(zip(("dx", "dweight", "dbias"), torch.autograd.grad(y, leaves, dy), strict=True))
    theirs |= {"y": y.detach()} | (
        {"running_mean": mean, "running_var": variance} if training else {}
    )
    bounds = case.bars()
    assert all(bounds[name].worst(tensor.numpy()) < 0.01 for name, tensor in theirs.items())


def test_the_mean_is_corrected():
    x = normal((4000, 1), "float64") + 1e15
    exact_mean = sum(map(Fraction, x.ravel())) / x.size
    deviations = np.array([float(Fraction(value) - exact_mean) for value in x.ravel()])
    assert reference.forward(x, eps=0).y.ravel() == pytest.approx(
        deviations / deviations.std(), abs=1e-13
    )


@pytest.mark.parametrize(
    ("exact", "result", "right"),
    [(1, 1 + 2**-10, True), (1, 1 + 2**-9, False), (1, np.nan, False), (1, np.inf, False),
     (np.nan, 1, False), (np.nan, np.nan, True), (np.inf, np.nan, True), (np.inf, 65504, False),
     (1e5, np.inf, True), (1e5, -np.inf, False), (0, 2**-24, True), (0, 2**-23, False)],
)  # fmt: skip
def test_a_tolerance_allows_one_last_place_and_no_stray_nan(exact, result, right):
    bound = ErrorBound(np.float64([exact]), np.zeros(1))
    assert (bound.worst(np.float16([result])) <= 1) == right


def test_one_wrong_element_shows_anywhere_in_a_large_result():
    exact = normal((3, 7, 1001), "float64")
    bound = ErrorBound(exact, np.full((1, 7, 1), 1e-3))
    for where in [(0, 0, 0), (1, 3, 500), (2, 6, 1000)]:
        result = np.asfortranarray(exact)
        result[where] += 0.5
        assert bound.worst(result) == pytest.approx(500)
        assert bound.largest_error(result) == pytest.approx(0.5)
