"""A repeated call runs the first one's plan on its own arrays: in the simulator, and on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import CudaBackend
from nbnorm.kernels.gpu.policy import less_margin
from nbnorm.kernels.gpu.runtime.launch import COOPERATIVE_LAUNCH_TOO_LARGE
from nbnorm.kernels.pipeline.plan import AMONG_RANKS
from nbnorm.kernels.pipeline.request import Request
from nbnorm.testing.arrays.transfer import LAYOUTS, to_host
from nbnorm.testing.oracle.cases import Case

from ..simulator import Simulator, standing_in
from ..support import Runner, unaligned, varied
from ..support.allocations import before_each_allocation
from ..support.cards import H100, T4
from ..support.plans import NCHW_GROUPS, PLANS
from ..support.sync_cases import joint_forward


@pytest.fixture
def planned(monkeypatch, no_plans):
    """Each request that reaches a planner."""
    requests, plan = [], Request.plan
    monkeypatch.setattr(Request, "plan", lambda self: requests.append(self) or plan(self))
    return requests


@pytest.fixture(params=[Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def backend_with(request):
    return request.param


@pytest.mark.parametrize("plan", PLANS)
def test_a_repeated_call_takes_new_arrays(backend_with, plan, planned):
    policy, shape, layout = PLANS[plan]
    runner, alive = Runner(backend_with(policy)), []  # so that no address comes twice
    for seed in (1, 2) if backend_with is Simulator else (1, 2, 3):  # it is slow
        x = LAYOUTS[layout](varied(shape, seed=seed))
        alive.append(case := Case.around(x, seed, activation="relu", residual=True))
        alive.append(runner.check(case))
        assert len(planned) == 2


def test_pointers_into_the_middle_of_a_buffer_move_with_it(backend_with, planned):
    runner = Runner(backend_with())
    whole = [runner.put(varied((3, 4, 8, 4), seed=seed)) for seed in (1, 2)]
    tables = [runner.put(np.zeros((2, 4), np.float32)) for _ in whole]
    for x, table in zip(whole, tables, strict=True):
        state = {"running_mean": table[0], "running_var": table[1], "momentum": 1.0}
        nbnorm.batch_norm(x[1:], **state, backend=runner.backend)
    for x, table in zip(whole, tables, strict=True):
        part = to_host(x)[1:]
        expected = part.mean((0, 2, 3)), part.var((0, 2, 3), ddof=1)
        np.testing.assert_allclose(to_host(table), expected, rtol=1e-5)
    assert len(planned) == 1


def test_another_alignment_is_another_request():
    simulator, case = Simulator(), Case.around(varied((4, 8, 4, 4)))
    for x in (case.x, unaligned(case.x), case.x):
        Runner(simulator).check(replace(case, x=x))
        assert (simulator.launches[-1].variant.access == "scalar") == (x is not case.x)


def test_a_repeated_call_still_refuses_overlap():
    x = varied((9, 3, 4))
    nbnorm.batch_norm(x[:4], out=x[4:8])
    with pytest.raises(ValueError, match="out must not"):
        nbnorm.batch_norm(x[:4], out=x[1:5])


def test_darknets_functions_and_the_synchronised_layer_are_planned_once(planned):
    with standing_in(Simulator()):
        for x in [varied((5, 3, 7), seed=seed) for seed in (1, 2)]:
            np.testing.assert_allclose(nbnorm.kernels.fast_mean(x), x.mean((0, 2)), rtol=1e-5)
            saved = joint_forward(x, None, None)[1]
            np.testing.assert_allclose(saved.mean, x.mean((0, 2)), rtol=1e-5)
    assert len(planned) == 3


def test_a_plan_is_made_before_anything_is_allocated(planned):
    x, seen = varied((5, 3, 14))[..., ::2], []
    with before_each_allocation("cpu", lambda nbytes: seen.append(len(planned))):
        nbnorm.batch_norm(x, backend=Simulator())
    assert set(seen) == {1}


def test_a_cooperative_launch_that_does_not_fit_gives_way_to_passes():
    class Crowded(Simulator):
        crowded = True

        def run(self, launch, memory):
            if launch.cooperative and self.crowded:
                return COOPERATIVE_LAUNCH_TOO_LARGE
            return super().run(launch, memory)

    simulator, case = Crowded(NCHW_GROUPS), Case.around(varied((33, 5, 16, 16)))
    for simulator.crowded in (True, True, False):
        simulator.launches.clear()
        Runner(simulator).check(case)
        assert len(simulator.launches) == (6 if simulator.crowded else 2)


def test_cooperative_launches_can_be_turned_off(backend_with, planned, monkeypatch):
    runner, case = Runner(backend_with(NCHW_GROUPS)), Case.around(varied((33, 5, 16, 16)))
    for allowed in (True, False, True):
        monkeypatch.setenv("NBNORM_COOPERATIVE", str(int(allowed)))
        runner.check(case)
    plans = [request.plan() for request in planned.copy()]
    waits = [any(getattr(step, "cooperative", False) for step in plan.steps) for plan in plans]
    assert waits == [True, True, False, False]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_margin_leaves_multiprocessors_free(layout, monkeypatch, no_plans):
    case, blocks = Case.around(LAYOUTS[layout](varied((64, 16, 16, 16)))), []
    for margin in "", "3", "0":
        monkeypatch.setenv("NBNORM_MARGIN", margin)
        Runner(simulator := Simulator()).check(case)
        waiting = [each.grid for each in simulator.launches if each.cooperative]
        blocks.append(max((x * y for x, y in waiting), default=0))
    assert blocks[0] == blocks[2] > blocks[1]


@pytest.mark.parametrize("margin", ["-1", "6", "some"])
def test_a_margin_that_is_no_part_of_the_card(margin, monkeypatch):
    monkeypatch.setenv("NBNORM_MARGIN", margin)
    with pytest.raises(nbnorm.BackendError, match=f"NBNORM_MARGIN must .* 6 .* got '{margin}'"):
        nbnorm.batch_norm(varied((4, 3)), backend=Simulator())


def test_the_margin_among_ranks():
    left = [less_margin(card, AMONG_RANKS).multiprocessors for card in (H100, T4)]
    assert left == [100, 30]


@pytest.mark.parametrize("name", ["ddof", "channel_axis"])
def test_an_option_that_changes_in_place_is_read_again(torch, name):
    x, option = varied((4, 3, 5)), torch.tensor(1)
    nbnorm.batch_norm(x, **{name: option})
    option += 1
    assert np.array_equal(*(nbnorm.batch_norm(x, **{name: each})[0] for each in (option, 2)))
