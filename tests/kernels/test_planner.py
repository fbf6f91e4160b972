"""Launch policy is pure, so it is tested here at sizes and on cards that are not at hand."""

from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbnorm
from nbnorm.cli.networks import RESNET50, shapes
from nbnorm.kernels.dtypes import FLOAT16, FLOAT32, FLOATS
from nbnorm.kernels.formulas.intrinsics import Fused
from nbnorm.kernels.gpu.block.geometry import COLUMN_THREADS, Planes, Slabs
from nbnorm.kernels.gpu.codegen.variants import all_variants
from nbnorm.kernels.gpu.plan import plan_finish, plan_one_launch, plan_pass
from nbnorm.kernels.gpu.policy import AUTOMATIC, Card, Shape

H100 = Card(90, 132, 2048, 32, 65536, 227 * 1024, 50 * 2**20, True)
T4 = Card(75, 40, 1024, 16, 65536, 64 * 1024, 4 * 2**20, True)
PASSES = ["moments", "gradient_sums", "normalize", "input_gradient"]
VARIANTS = set(all_variants())

lengths = st.integers(0, 26).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))
any_shape = st.builds(
    Shape,
    lengths,
    lengths,
    lengths,
    st.sampled_from(list(FLOATS.values())),
    st.booleans(),
    st.sampled_from(get_args(Fused)),
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    any_shape.filter(lambda s: s.size < 2**36 and s.outer * s.inner < 2**30),
    st.sampled_from([H100, T4]),
)
def test_every_plan_can_be_launched_and_covers_the_tensor(shape, card):
    one_launch = [
        plan_one_launch(kernel, shape, card, AUTOMATIC) for kernel in ("forward", "backward")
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
        assert 0 < threads * variant.registers <= card.registers_per_sm
        if sweep in one_launch and sweep.records:
            registers = grid_x * grid_y * threads * variant.registers
            assert registers <= card.multiprocessors * card.registers_per_sm
        if isinstance(geometry, Planes):
            last = geometry.pieces * threads * variant.vectors - 1
            assert geometry.channel_slots - 1 <= last < 2**31
            assert geometry.multiplier < 2**32
            for slot in (last, geometry.channel_slots - 1, geometry.channel_slots):
                assert slot * geometry.multiplier >> geometry.shift == slot // geometry.slots
        elif isinstance(geometry, Slabs):
            lanes, stack = sweep.block
            assert geometry.channels <= threads
            assert -(-stack // 2) * lanes <= COLUMN_THREADS
            assert geometry.total * geometry.channels >= shape.channels
            assert grid_x * grid_y <= card.multiprocessors
            assert sweep.shared_bytes < card.shared_per_block
            assert_rows_are_covered(geometry.rows, sweep, shape)
        else:
            assert threads <= COLUMN_THREADS
            assert grid_x * sweep.block[0] >= geometry.vectors
            assert_rows_are_covered(geometry, sweep, shape)
        _, (side_by_side, stack) = plan_finish(sweep.records // shape.channels or 1, shape.channels)
        assert 0 < side_by_side * stack <= COLUMN_THREADS


def assert_rows_are_covered(rows, sweep, shape):
    """Only the last step may pass the end of the tensor."""
    step = sweep.grid[1] * sweep.block[1] * rows.vectors * sweep.variant.width
    assert (rows.steps - 1) * step < shape.size <= rows.steps * step


@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_resnet50_stays_on_the_chip_of_an_h100(kernel):
    for batch, channels, height, width in shapes(RESNET50, 128):
        shape = Shape(batch, channels, height * width, FLOAT32, True)
        assert plan_one_launch(kernel, shape, H100, AUTOMATIC)


@pytest.mark.parametrize("inner", [1, 49, 4096])
def test_partials_do_not_grow_with_the_batch(inner):
    small, large = (Shape(2**bits // inner, 64, inner, FLOAT16, True) for bits in (21, 24))
    records = [plan_pass("moments", shape, H100, AUTOMATIC).records for shape in (small, large)]
    assert records[1] <= 1.25 * records[0]


@pytest.mark.parametrize("sizes", [(16, 255, 169), (64, 1023, 225), (32, 50257, 1)])
def test_odd_samples_leave_fewer_bytes_of_partials_than_the_tensor_has(sizes):
    shape = Shape(*sizes, FLOAT16, True)
    assert 16 * plan_pass("moments", shape, H100, AUTOMATIC).records < shape.size


def test_a_size_past_the_limit_is_refused():
    with pytest.raises(nbnorm.BackendError, match=r"fewer than \d+ vectors in a channel"):
        plan_pass("moments", Shape(2**20, 2, 2**14, FLOAT16, True), H100, AUTOMATIC)
