"""The GPU's synchronised forward and backward, in the simulator, with ranks that take turns."""

import numpy as np
import pytest
from greenlet import getcurrent, greenlet

from nbnorm.kernels import sync
from nbnorm.kernels.arrays import as_array
from nbnorm.kernels.gpu.passes import GpuPasses
from nbnorm.kernels.places import NumPyPlace
from nbnorm.testing.cases import Case

from .simulator import Simulator
from .support import varied
from .sync_cases import assert_make_up_the_whole, hard_cases, share

CASES = hard_cases()


class Rank(Simulator):
    """It may read its inputs, and write its state and what it allocates."""

    def __init__(self, size):
        super().__init__()
        self.size, self._written = size, []

    def gather(self, everyone, own):
        everyone[:] = getcurrent().parent.switch(own)

    def passes(self, place, layout, tensors):
        self._staged = len(place.temporaries)
        return GpuPasses(place, layout, tensors, self, self.policy)

    def allocated(self, array):
        array.native[...] = 0x7F  # where zeros might pass for right
        self._written.append(array)
        return array

    def step(self, case, x, dy, **options):
        getcurrent().rank = self
        state = {name: getattr(case, name) for name in ("running_mean", "running_var")}
        state = {name: array.copy() for name, array in state.items() if array is not None}
        state["num_batches_tracked"] = np.array(3)
        self._read = [as_array(a, "") for a in (x, dy, case.weight, case.bias) if a is not None]
        self._written += [as_array(array, name) for name, array in state.items()]
        y, saved = sync.forward(
            self, x, case.weight, case.bias, **state, **options, engine=self.passes
        )
        dx, dweight, dbias = sync.backward(self, dy, x, saved, self.passes)
        assert state["num_batches_tracked"] == 4
        results = {"y": y, "dx": dx, "dweight": dweight, "dbias": dbias, **state}
        return {name: array for name, array in results.items() if array is not None}


@pytest.fixture(autouse=True)
def _watch_allocations(monkeypatch):
    empty = NumPyPlace.empty
    monkeypatch.setattr(NumPyPlace, "empty", lambda *a: getcurrent().rank.allocated(empty(*a)))


def run(case, sizes, **options):
    ranks = [greenlet(Rank(len(sizes)).step) for _ in sizes]
    sent = [
        rank.switch(case, share(case.x, sizes, i), share(case.dy, sizes, i), **options)
        for i, rank in enumerate(ranks)
    ]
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
