"""The strategies reach what they promise, and shrink."""

from dataclasses import replace
from itertools import islice
from math import prod

import numpy as np
import pytest
from hypothesis import find, given

from nbnorm.testing import Plan, Problem, problems, shapes
from nbnorm.testing.generate.scope import Scope
from nbnorm.testing.generate.strategies import FULL_INTERFACE, VALUES, draw_problems
from nbnorm.testing.judges import variations
from nbnorm.testing.oracle.bounds import CaseBounds


@given(problems(max_size=3000))
def test_a_problem_is_valid_and_its_repr_makes_the_same_arrays(problem):
    again = eval(repr(problem), {"Problem": Problem, "Plan": Plan})
    assert again == problem
    assert problem.is_valid
    assert prod(problem.shape) <= 3000
    case = problem.case()
    assert (case.x.shape, case.x.dtype.name) == (problem.shape, problem.dtype)
    assert np.isfinite(case.x.astype(float)).all()
    assert case.x.tobytes() == again.case().x.tobytes()


@given(shapes(ranks=(4, 6), max_size=100))
def test_shapes_keep_to_their_limits(shape):
    assert len(shape) in (4, 6)
    assert 1 <= prod(shape) <= 100


def test_hypothesis_shrinks_to_a_readable_problem():
    # Whether Hypothesis can also drop an axis, or leave the long lengths, depends on its seed.
    drawn = problems(plain=True, ranks=(2,), max_size=1000)
    found = find(drawn, lambda problem: problem.shape[1] > 32 and problem.offset > 0)
    assert repr(found) == "Problem(shape=(2, 33), offset=10.0)"


def test_a_run_reaches_every_choice_and_the_far_edges():
    drawn = list(islice(draw_problems(Scope(), 0), 1000))
    assert len(set(drawn)) == 1000
    assert len({problem.shape for problem in drawn}) > 800
    for name, table in (VALUES | FULL_INTERFACE).items():
        assert name == "seed" or {getattr(problem, name) for problem in drawn} == set(table)
    assert sum(problem.count > 2**15 for problem in drawn) > 30
    assert any(prod(problem.shape) // problem.count > 2**16 for problem in drawn)
    assert any(problem.shape[0] > 2**16 for problem in drawn)


def test_the_recipe_is_followed():
    def case(**recipe):
        return Problem((50, 4, 6), **recipe).case()

    assert case(layout="channels_last").x.strides == (96, 4, 16)
    assert case(view="unaligned").x.ctypes.data % 16 == 4
    assert case(view="sliced").x.strides == (112, 28, 4)
    assert case(view="reversed").x.strides[0] < 0
    assert case(dy_view="broadcast").dy.strides[0] == 0
    assert list(np.ptp(case(constant=True).x, axis=(0, 2)) == 0) == [True, False, False, True]
    assert (case(outlier="last").x[-1, :, -1] > 9000).all()
    assert (abs(case(offset=1e4, scale=1e-3).x) > 4).all()
    assert case(residual=True, residual_view="other_layout").residual.strides == (96, 4, 16)
    assert case(channel_axis=(0, 2)).weight.shape == (50, 6)


@given(problems(max_size=500, inference=False))
def test_a_shift_is_exact(problem):
    far = variations.shifted(problem.case(), problem.case().forward())
    own_y = far.case.bars()["y"].exact
    assert far.under("strict")["y"].worst(own_y) < 1e-2


@pytest.mark.parametrize("tolerance", ["two_pass", "one_pass"])
def test_the_wider_tolerances_are_near_the_tolerance_for_plain_data(tolerance):
    case_bounds = CaseBounds(Problem((8, 3, 4, 4)).case())
    strict, wider = case_bounds.under("strict"), case_bounds.under(tolerance)
    for name, bound in strict.items():
        assert (bound.allowed <= wider[name].allowed).all()
        assert (wider[name].allowed < 10 * bound.allowed).all()


@pytest.mark.parametrize("dy_view", ["like_x", "broadcast"])
def test_dy_is_zero_on_the_kink_and_keeps_its_view(dy_view):
    plain = Problem((5, 4, 6), constant=True, bias=False, view="sliced", dy_view=dy_view)
    dy, before = replace(plain, activation="relu").case().dy, plain.case().dy
    assert dy.strides == before.strides
    assert not dy[:, ::3].any()
    assert np.array_equal(dy[:, 1:3], before[:, 1:3])
