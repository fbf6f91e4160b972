"""`test_plans`, for group and instance norm."""

from dataclasses import replace

import numpy as np
import pytest

from nbnorm.backends import CudaBackend
from nbnorm.kernels.gpu.policy import Policy
from nbnorm.testing import Problem
from nbnorm.testing.arrays.transfer import LAYOUTS
from nbnorm.testing.oracle.cases import Case

from ..simulator import Simulator
from ..support import DTYPES, Runner, assert_same_bits, combinations, normal, varied
from ..support.plans import GROUP_PLANS


@pytest.fixture(params=[Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def forced(request):
    return lambda plan: Runner(request.param(GROUP_PLANS[plan][0]))


def case_for(plan, dtype="float32", change=lambda x: x, **options):
    _, shape, groups, layout = GROUP_PLANS[plan]
    x = varied((1, shape[0] * shape[1], *shape[2:]), dtype).reshape(shape)  # samples differ too
    return Case.around(LAYOUTS[layout](change(x)), num_groups=groups, **options)


@pytest.mark.parametrize(("plan", "dtype"), combinations(GROUP_PLANS, DTYPES))
def test_training(forced, plan, dtype):
    forced(plan).check(case_for(plan, dtype))


@pytest.mark.parametrize("plan", GROUP_PLANS)
def test_each_plan_is_reached_and_no_order_changes_a_bit(plan):
    simulators = [Simulator(GROUP_PLANS[plan][0], seed=seed) for seed in (1, 2)]
    assert_same_bits(*(Runner(each).check(case_for(plan, "float16")) for each in simulators))
    first = simulators[0].launches[0]
    family = first.variant.kernel.name.rpartition("_")[0]
    assert plan.startswith(f"{family} {first.variant.access}")
    assert "share a block" not in plan or first.arguments[-1].groups_per_block > 1
    assert first.cooperative == ("exchanges" in plan)


FUSIONS = {
    "relu": ("float16", {"activation": "relu"}),
    "silu": ("bfloat16", {"activation": "silu"}),
    "gelu": ("float16", {"activation": "gelu"}),
    "add leaky": ("bfloat16", {"activation": "leaky_relu", "residual": True}),
    "add": ("float32", {"residual": True}),
}


@pytest.mark.parametrize(("plan", "fusion"), combinations([*GROUP_PLANS, *GROUP_PLANS], FUSIONS))
def test_fusion(forced, plan, fusion):
    dtype, options = FUSIONS[fusion]
    forced(plan).check(case_for(plan, dtype, **options))


@pytest.mark.parametrize("plan", GROUP_PLANS)
def test_a_large_offset_a_nan_and_a_weight_of_zero(forced, plan):
    def harden(x):
        x += 1e6
        x[0, 0, ...].flat[0], x[-1, -1, ...].flat[0] = -3e6, np.nan
        return x

    case = case_for(plan, change=harden)
    case.weight[1:2] = 0
    forced(plan).check(case)


@pytest.mark.parametrize("plan", GROUP_PLANS)
def test_a_constant_group_gives_exactly_the_bias(forced, plan):
    case = case_for(plan, change=lambda x: np.full_like(x, 12345.678))
    assert (np.moveaxis(forced(plan).run(case)["y"], 1, -1) == case.bias).all()


@pytest.mark.parametrize("plan", [plan for plan in GROUP_PLANS if "instances" in plan])
def test_no_weights(forced, plan):
    forced(plan).check(replace(case_for(plan), weight=None, bias=None))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_sample_needs_no_launch_to_sum_over_samples(layout):
    case = Case.around(LAYOUTS[layout](varied((1, 8, 12, 12))), num_groups=8, activation="silu")
    Runner(simulator := Simulator()).check(case)
    assert "persistent_backward" in simulator.launches[-1].variant.name


@pytest.mark.parametrize(("side", "access"), [(16, "ragged"), (104, "vector")])
def test_the_forward_of_a_few_short_planes_takes_short_tiles(side, access):
    case = Case.around(varied((1, 2, side, side), "bfloat16"), num_groups=2)
    Runner(simulator := Simulator()).check(case)
    assert simulator.launches[0].variant.access == access


@pytest.mark.parametrize("backend", [Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def test_large_weights_do_not_show_the_rounding_of_a_mean_of_few_values(backend):
    problem = Problem(
        (128, 128, 1, 4),
        layout="channels_last",
        activation="gelu",
        norm="instance",
        weight_scale=200.0,
    )
    Runner(backend()).check(problem.case())


@pytest.mark.parametrize("backend", [Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [7, 15])
def test_instances_that_share_a_block_have_means_that_are_off_by_about_one_rounding(backend, count):
    """The last block is not full. float64 running statistics show all of the mean."""
    x = normal((1, 1023, count), "float32")
    running = {"running_mean": np.zeros(1023), "running_var": np.ones(1023)}
    case = Case(x, x, **running, options={"momentum": 1}, num_groups=1023)
    mean = Runner(backend(Policy("nchw_persistent"))).run(case)["running_mean"]
    wide = x[0].astype(np.float64)
    assert np.max(abs(mean - wide.mean(1)) / wide.std(1)) < 1.2 * 2**-24


@pytest.mark.parametrize("plan", ["nhwc_persistent vector, odd rows", "nhwc_multipass vector"])
def test_channels_between_other_axes(forced, plan):
    x = varied((3, 6, 8, 5)).transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3)
    forced(plan).check(Case.around(x, num_groups=2))
