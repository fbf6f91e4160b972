"""Every GPU kernel under forced plans: in the simulator, and on a GPU if there is one."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from nbnorm.backends import CudaBackend
from nbnorm.kernels.gpu.policy import Policy
from nbnorm.testing import Problem
from nbnorm.testing.arrays.transfer import LAYOUTS
from nbnorm.testing.oracle.cases import Case

from ..simulator import SMALL_CARD, Simulator
from ..support import DTYPES, Runner, assert_same_bits, combinations, normal, unaligned, varied
from ..support.plans import NCHW_GROUPS, NHWC_GROUPS, PLANS


@pytest.fixture(params=[Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def forced(request):
    return lambda policy: Runner(request.param(policy))


def case_for(plan, dtype="float32", change=lambda x: x, **options):
    _, shape, layout = PLANS[plan]
    return Case.around(LAYOUTS[layout](change(varied(shape, dtype))), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("plan", PLANS)
def test_training(forced, plan, dtype):
    policy = PLANS[plan][0]
    if policy is NCHW_GROUPS:  # room for a block group or two, so that each takes several channels
        policy = replace(policy, blocks={"float32": 16, "float64": 48}.get(dtype, 8))
    runner = forced(policy)
    runner.check(case_for(plan, dtype))
    if isinstance(runner.backend, Simulator):
        first = runner.backend.launches[0].variant
        assert plan.startswith(
            f"{first.kernel.name.removesuffix('_forward').removesuffix('_moments')} "
        )
        assert plan.split()[1].startswith(first.access)
        if "groups" in plan:
            assert [
                launch.grid[policy is NHWC_GROUPS] >= 3 for launch in runner.backend.launches
            ] == [
                True,
                True,
            ]


@pytest.mark.parametrize("plan", [plan for plan in PLANS if "groups" in plan])
def test_blocks_exchange_every_bit_of_a_float64(forced, plan):
    low_word_all_ones = np.nextafter(2.0**40, 0)
    case = case_for(plan, "float64", lambda x: np.full_like(x, low_word_all_ones))
    y = forced(replace(PLANS[plan][0], blocks=48)).run(case)["y"]
    assert (np.moveaxis(y, 1, -1) == case.bias).all()


@pytest.mark.parametrize("plan", PLANS)
def test_inference(forced, plan):
    forced(PLANS[plan][0]).check(case_for(plan, training=False))


FUSIONS = {
    "relu": ("float16", {"activation": "relu"}),
    "mish": ("float32", {"activation": "mish"}),
    "silu": ("bfloat16", {"activation": "silu"}),
    "add leaky": ("bfloat16", {"activation": "leaky_relu", "residual": True}),
    "add relu": ("float32", {"activation": "relu", "residual": True}),
}


def fused_runs():
    """The simulator is slow, so a quick run gives it only a sample of those in inference."""
    for plan, fusion, training in product(PLANS, FUSIONS, [True, False]):
        yield pytest.param(CudaBackend, plan, fusion, training, marks=pytest.mark.gpu)
        if training or (plan, fusion) in combinations(PLANS, FUSIONS):
            yield Simulator, plan, fusion, training


@pytest.mark.parametrize(
    ("forced", "plan", "fusion", "training"), list(fused_runs()), indirect=["forced"]
)
def test_fusion(forced, plan, fusion, training):
    dtype, options = FUSIONS[fusion]
    forced(PLANS[plan][0]).check(case_for(plan, dtype, training=training, **options))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mask_from_one_plan_serves_another(forced, dtype):
    case = Case.around(varied((8, 8, 3, 3), dtype), residual=True, activation="relu")
    policies = [
        Policy("nchw_persistent"),
        Policy("nhwc_persistent"),
        Policy("nchw_multipass", scalar=True),
    ]
    for forward, backward in zip(policies, policies[1:] + policies[:1], strict=True):
        forced(forward).check(case, backward=forced(backward).backend)


@pytest.mark.parametrize("plan", PLANS)
def test_a_large_offset_and_an_outlier(forced, plan):
    def harden(x):
        x += 1e6
        x[0, 0].flat[0] = -3e6
        return x

    forced(PLANS[plan][0]).check(case_for(plan, change=harden))


@pytest.mark.parametrize("num_groups", [None, 2])
def test_an_outlier_that_has_a_block_to_itself(forced, num_groups):
    """A dy with a large sum carries any error of the mean into dweight."""
    x = normal((1, 2, 4 * 4096 + 1))
    x[..., -1] = 1e4
    case = Case.around(x, num_groups=num_groups)
    forced(Policy("nchw_multipass")).check(replace(case, dy=case.dy + 3))


@pytest.mark.parametrize("plan", PLANS)
def test_a_constant_channel_gives_exactly_the_bias(forced, plan):
    case = case_for(plan, change=lambda x: np.full_like(x, 12345.678))
    y = forced(PLANS[plan][0]).run(case)["y"]
    assert (np.moveaxis(y, 1, -1) == case.bias).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "plan",
    [
        "nchw_persistent ragged, groups",
        "nchw_multipass ragged",
        "nhwc_multipass ragged, odd",
        "nhwc_persistent vector, odd groups",
    ],
)
def test_a_nan_of_all_ones_stays_in_its_channel(forced, plan, dtype):
    """Such a NaN looks like a partial that has not been published."""

    def poison(x):
        x.view(f"i{x.itemsize}")[:, 1] = -1
        return x

    forced(replace(PLANS[plan][0], blocks=40)).check(case_for(plan, dtype, poison))


@pytest.mark.parametrize("plan", PLANS)
def test_the_order_of_threads_and_blocks_changes_no_bit(plan):
    runs = [Runner(Simulator(PLANS[plan][0], seed=seed)).run(case_for(plan)) for seed in (1, 2)]
    assert_same_bits(*runs)


def test_a_group_with_more_blocks_than_threads(forced):
    forced(Policy("nchw_persistent", threads=32)).check(Case.around(normal((34, 2, 2048))))


@pytest.mark.parametrize("cached", [0, 1, 4, 7])
@pytest.mark.parametrize("rows", [7, 70, 250, 475])
def test_row_tiles_in_registers_in_shared_memory_and_read_again(forced, rows, cached):
    policy = Policy("nhwc_persistent", threads=8, blocks=1, tile_vectors=2, cached=cached)
    forced(policy).check(Case.around(varied((rows, 12)), activation="relu"))


@pytest.mark.parametrize("blocks", [12, 13, 23, 37])
@pytest.mark.parametrize("backend", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_large_group_exchanges_in_two_levels(backend, blocks):
    policy = Policy("nhwc_persistent", threads=8, blocks=blocks, tile_vectors=2, tiles=1)
    simulator = Simulator(policy, SMALL_CARD._replace(multiprocessors=blocks))
    case = Case.around(varied((19 * blocks, 12)))
    Runner(simulator if backend == "simulator" else CudaBackend(policy)).check(case)
    for launch in simulator.launches:
        assert launch.grid == (1, blocks)
        assert (launch.arguments[-1].fan_in > 1) == (blocks > 12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unaligned_tensors_take_the_scalar_kernels(layout):
    simulator = Simulator()
    Runner(simulator).check(Case.around(unaligned(LAYOUTS[layout](varied((4, 8, 4, 4))))))
    assert {launch.variant.access for launch in simulator.launches} == {"scalar"}


def test_no_block_waits_on_a_card_that_is_shared():
    simulator = Simulator(NCHW_GROUPS, SMALL_CARD._replace(cooperative=False))
    Runner(simulator).check(case_for("nchw_persistent vector, groups"))
    assert [launch.cooperative for launch in simulator.launches] == [False] * 6


@pytest.mark.parametrize("count", [7, 15])
@pytest.mark.parametrize(
    "family", ["nchw_multipass", "nchw_persistent", "nhwc_multipass", "nhwc_persistent"]
)
def test_the_mean_of_few_float32_values_is_off_by_about_one_rounding(forced, family, count):
    """A large weight multiplies that error. float64 running statistics show all of the mean."""
    x = normal((count, 512), "float32")
    case = Case(x, x, running_mean=np.zeros(512), running_var=np.ones(512), options={"momentum": 1})
    mean = forced(Policy(family)).run(case)["running_mean"]
    wide = x.astype(np.float64)
    assert np.max(abs(mean - wide.mean(0)) / wide.std(0)) < 1.2 * 2**-24


@pytest.mark.parametrize(
    "problem",
    [
        Problem((13, 817), seed=108, weight_scale=200.0),
        Problem((15, 3, 1, 2, 63), channel_axis=(1, 2, 3, 4), seed=16, weight_scale=200.0),
    ],
)
def test_large_weights_do_not_show_the_rounding_of_a_mean_of_few_values(forced, problem):
    forced(Policy()).check(problem.case())
