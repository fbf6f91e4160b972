"""The GPU's synchronised forward and backward, in the simulator, with ranks that take turns."""

import numpy as np
import pytest
from greenlet import getcurrent, greenlet

from nbnorm.testing.oracle.cases import Case

from ..simulator import Simulator, standing_in
from ..support import varied
from ..support.sync_cases import (
    assert_make_up_the_whole,
    hard_cases,
    joint_backward,
    joint_forward,
    share,
)

CASES = hard_cases()


def gather(own):
    return getcurrent().parent.switch(own)


def step(case, sizes, rank, **options):
    x, dy = (share(array, sizes, rank) for array in (case.x, case.dy))
    state = {name: getattr(case, name) for name in ("running_mean", "running_var")}
    state = {name: array.copy() for name, array in state.items() if array is not None}
    state["num_batches_tracked"] = np.array(3)
    if case.residual is not None:
        options["residual"] = share(case.residual, sizes, rank)
    options = case.options | options
    y, saved = joint_forward(x, case.weight, case.bias, gather=gather, **state, **options)
    gradients = joint_backward(dy, saved, gather)
    assert state["num_batches_tracked"] == 4
    return {"y": y, **gradients, **state}


def run(case, sizes, **options):
    ranks = [greenlet(step) for _ in sizes]
    with standing_in(Simulator()):
        sent = [rank.switch(case, sizes, i, **options) for i, rank in enumerate(ranks)]
        for _ in ("forward", "backward"):
            everyone = np.concatenate(sent)
            sent = [rank.switch(everyone) for rank in ranks]
    assert all(rank.dead for rank in ranks)
    return sent


@pytest.mark.parametrize("name", CASES)
def test_uneven_and_empty_ranks(name):
    assert_make_up_the_whole(CASES[name], run(CASES[name], (0, 1, 4, 0, 3)))


def test_more_ranks_than_a_thread_merges():
    case = Case.around(varied((19, 3)) + 1e4)
    assert_make_up_the_whole(case, run(case, [1] * 19))


def test_a_cumulative_average():
    case = Case.around(varied((8, 3)), momentum=1 / 4)
    assert_make_up_the_whole(case, run(case, (5, 3), momentum=None))


@pytest.mark.parametrize(("sizes", "eps"), [((0, 0), 0.0), ((0, 1), 1e-5)])
def test_too_few_values_leave_the_statistics(sizes, eps):
    case = CASES["matrix"]
    for results in run(case, sizes, eps=eps):
        assert (results["y"] == case.bias).all()
        assert not results["dx"].any()
        assert not results["dweight"].any()
        assert np.array_equal(results["running_mean"], case.running_mean)
        assert np.array_equal(results["running_var"], case.running_var)
