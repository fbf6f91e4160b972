"""`test_plans`, for group and instance norm."""

from dataclasses import replace

import numpy as np
import pytest

from nbnorm.backends import CudaBackend
from nbnorm.kernels.gpu.policy import Policy
from nbnorm.testing.cases import Case
from nbnorm.testing.transfer import LAYOUTS

from ..simulator import Simulator
from ..support import DTYPES, Runner, assert_same_bits, combinations, varied

PIECES = Policy(threads=32, blocks=48)
ROWS = Policy("nhwc_persistent", threads=48, tile_vectors=2, tiles=2, cached=1)
PASSES = Policy("nchw_multipass", threads=32, blocks=6)
SCALAR = Policy(scalar=True, threads=32)
PLANS = {  # by the family and access that it must reach: policy, shape, groups and layout
    "nchw_persistent vector, planes share a warp": (Policy(blocks=2), (3, 20, 8, 8), 2, "nchw"),
    "nchw_persistent vector, exchanges": (PIECES, (2, 6, 40, 56), 2, "nchw"),
    "nchw_persistent vector, instances": (Policy(blocks=4), (3, 3, 16, 16), 3, "nchw"),
    "nchw_persistent ragged, exchanges": (PIECES, (3, 90, 7, 7), 2, "nchw"),
    "nchw_persistent ragged, rank 2": (Policy(), (5, 30), 3, "nchw"),
    "nchw_persistent ragged, stacked instances": (Policy(blocks=2), (7, 3, 3, 3), 3, "nchw"),
    "nchw_persistent vector, stacked": (Policy(blocks=2), (7, 9, 4, 4), 3, "nchw"),
    "nchw_persistent ragged, one channel": (Policy(), (3, 1, 9, 9), 1, "nhwc"),
    "nchw_multipass vector": (PASSES, (2, 6, 24, 24), 2, "nchw"),
    "nchw_multipass ragged": (PASSES, (3, 20, 5, 5), 1, "nchw"),
    "nchw_multipass scalar": (SCALAR, (2, 3, 5, 5), 3, "nchw"),
    "nhwc_persistent vector, instances": (Policy(threads=32), (7, 16, 3, 3), 16, "nhwc"),
    "nhwc_persistent vector, exchanges": (ROWS, (2, 48, 15, 15), 8, "nhwc"),
    "nhwc_persistent vector, a short last tile": (ROWS, (2, 40, 3, 3), 10, "nhwc"),
    "nhwc_persistent vector, odd rows": (Policy(), (3, 6, 4, 9), 2, "nhwc"),
    "nhwc_multipass vector": (PASSES, (3, 24, 7, 7), 4, "nhwc"),
    "nhwc_multipass vector, a wide group": (Policy(), (2, 264, 2, 1), 1, "nhwc"),
    "nhwc_multipass scalar, odd samples": (Policy(threads=32), (3, 9, 5, 7), 3, "nhwc"),
}


@pytest.fixture(params=[Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def forced(request):
    return lambda plan: Runner(request.param(PLANS[plan][0]))


def case_for(plan, dtype="float32", change=lambda x: x, **options):
    _, shape, groups, layout = PLANS[plan]
    x = varied((1, shape[0] * shape[1], *shape[2:]), dtype).reshape(shape)  # samples differ too
    return Case.around(LAYOUTS[layout](change(x)), num_groups=groups, **options)


@pytest.mark.parametrize(("plan", "dtype"), combinations(PLANS, DTYPES))
def test_training(forced, plan, dtype):
    forced(plan).check(case_for(plan, dtype))


@pytest.mark.parametrize("plan", PLANS)
def test_each_plan_is_reached_and_no_order_changes_a_bit(plan):
    simulators = [Simulator(PLANS[plan][0], seed=seed) for seed in (1, 2)]
    assert_same_bits(*(Runner(each).check(case_for(plan, "float16")) for each in simulators))
    first = simulators[0].launches[0]
    family = first.variant.kernel.name.rpartition("_")[0]
    assert plan.startswith(f"{family} {first.variant.access}")
    assert "stacked" not in plan or first.arguments[-1].stack > 1
    assert first.cooperative == ("exchanges" in plan)


FUSIONS = {
    "relu": ("float16", {"activation": "relu"}),
    "silu": ("bfloat16", {"activation": "silu"}),
    "gelu": ("float16", {"activation": "gelu"}),
    "add leaky": ("bfloat16", {"activation": "leaky_relu", "residual": True}),
    "add": ("float32", {"residual": True}),
}


@pytest.mark.parametrize(("plan", "fusion"), combinations([*PLANS, *PLANS], FUSIONS))
def test_fusion(forced, plan, fusion):
    dtype, options = FUSIONS[fusion]
    forced(plan).check(case_for(plan, dtype, **options))


@pytest.mark.parametrize("plan", PLANS)
def test_a_large_offset_a_nan_and_a_weight_of_zero(forced, plan):
    def harden(x):
        x += 1e6
        x[0, 0, ...].flat[0], x[-1, -1, ...].flat[0] = -3e6, np.nan
        return x

    case = case_for(plan, change=harden)
    case.weight[1:2] = 0
    forced(plan).check(case)


@pytest.mark.parametrize("plan", PLANS)
def test_a_constant_group_gives_exactly_the_bias(forced, plan):
    case = case_for(plan, change=lambda x: np.full_like(x, 12345.678))
    assert (np.moveaxis(forced(plan).run(case)["y"], 1, -1) == case.bias).all()


@pytest.mark.parametrize("plan", [plan for plan in PLANS if "instances" in plan])
def test_no_weights(forced, plan):
    forced(plan).check(replace(case_for(plan), weight=None, bias=None))


@pytest.mark.parametrize("plan", ["nhwc_persistent vector, odd rows", "nhwc_multipass vector"])
def test_channels_between_other_axes(forced, plan):
    x = varied((3, 6, 8, 5)).transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3)
    forced(plan).check(Case.around(x, num_groups=2))
