"""Launch policy is pure, so it is tested here at sizes and on cards that are not at hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbnorm.kernels.dtypes import FLOAT16, FLOAT32, FLOATS
from nbnorm.kernels.gpu.geometry import COLUMN_THREADS, Planes
from nbnorm.kernels.gpu.plan import AUTOMATIC, Card, Shape, plan_finish, plan_on_chip, plan_pass
from nbnorm.kernels.gpu.variants import all_variants

import nbnorm
from nbnorm.cli.networks import RESNET50, shapes

H100 = Card(90, 132, 2048, 32, 65536, True)
T4 = Card(75, 40, 1024, 16, 65536, True)
PASSES = ["moments", "gradient_sums", "normalize", "input_gradient"]
VARIANTS = set(all_variants())

lengths = st.integers(0, 26).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))
any_shape = st.builds(
    Shape, lengths, lengths, lengths, st.sampled_from(list(FLOATS.values())), st.booleans()
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    any_shape.filter(lambda s: s.size < 2**36 and s.outer * s.inner < 2**30),
    st.sampled_from([H100, T4]),
)
def test_every_plan_can_be_launched_and_covers_the_tensor(shape, card):
    one_launch = [
        plan_on_chip(kernel, shape, card, AUTOMATIC) for kernel in ("forward", "backward")
    ]
    for sweep in [
        *filter(None, one_launch),
        *(plan_pass(k, shape, card, AUTOMATIC) for k in PASSES),
    ]:
        (grid_x, grid_y), threads = sweep.grid, sweep.block[0] * sweep.block[1]
        variant, geometry = sweep.variant, sweep.geometry
        assert variant in VARIANTS  # so `nbnorm warm` has it, whatever the batch size
        assert 0 < grid_x < 2**31
        assert 0 < grid_y < 2**16
        assert 0 < threads * variant.budget.registers <= card.registers_per_sm
        if sweep in one_launch and grid_x > 1:
            registers = grid_x * grid_y * threads * variant.budget.registers
            assert registers <= card.multiprocessors * card.registers_per_sm
        if isinstance(geometry, Planes):
            last = geometry.pieces * threads * variant.budget.depth - 1
            assert geometry.channel_slots - 1 <= last < 2**31
            assert geometry.multiplier < 2**32
            for slot in (last, geometry.channel_slots - 1, geometry.channel_slots):
                assert slot * geometry.multiplier >> geometry.shift == slot // geometry.slots
        else:
            assert threads <= COLUMN_THREADS
            assert geometry.rows * geometry.width + geometry.tail == shape.size
            assert grid_x * sweep.block[0] * variant.width >= geometry.width
        _, (side_by_side, stack) = plan_finish(sweep.parts, shape.channels)
        assert 0 < side_by_side * stack <= COLUMN_THREADS


@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_resnet50_stays_on_the_chip_of_an_h100(kernel):
    for batch, channels, height, width in shapes(RESNET50, 128):
        shape = Shape(batch, channels, height * width, FLOAT32, True)
        assert plan_on_chip(kernel, shape, H100, AUTOMATIC)


@pytest.mark.parametrize("inner", [1, 49, 4096])
def test_partials_do_not_grow_with_the_batch(inner):
    small, large = (Shape(2**bits // inner, 64, inner, FLOAT16, True) for bits in (21, 24))
    parts = [plan_pass("moments", shape, H100, AUTOMATIC).parts for shape in (small, large)]
    assert parts[1] <= 1.25 * parts[0]


def test_a_size_past_the_limit_is_refused():
    with pytest.raises(nbnorm.BackendError, match=r"fewer than \d+ vectors in a channel"):
        plan_pass("moments", Shape(2**20, 2, 2**14, FLOAT16, True), H100, AUTOMATIC)
