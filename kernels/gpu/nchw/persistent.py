"""Training in one launch for NCHW data: persistent kernels, which read each element once.

A group is the values that have one mean: in batch norm, a channel. The blocks with one blockIdx.y
take one group at a time, a piece for each block, and keep it in registers from the reduction to the
output. Memory would idle while the blocks exchange totals, so each prefetches its piece of their
next group into the L2 cache before it waits. The launch is cooperative unless a group is one piece.
"""

from ...formulas.batch_norm import (
    affine_parameters,
    batch_statistics,
    forward_coefficients,
    save_moments,
    save_parameters,
    saved_instance,
    saved_moments,
    update_running,
    write_parameter_gradients,
)
from ...formulas.group_norm import gradient_coefficients
from ...formulas.intrinsics import GROUPED, RESIDUAL, acc_t
from ...formulas.moments import add_sums, merge_moments, no_moments, no_sums
from ...formulas.structs import Address, BackwardParams, Fusion, Moments, Sums, TrainParams
from ..block.exchange import gather_totals
from ..block.geometry import Planes, Tensor
from ..block.intrinsics import (
    ITEMSIZE,
    KEEPS_DZ,
    TILE_ELEMENTS,
    VEC_BYTES,
    VEC_SIZE,
    VECS_PER_THREAD,
    Registers,
    cuda,
    i32,
    ld_cs,
    no_vector,
    prefetch_parameters,
    range32,
    registers,
)
from ..block.load_store import (
    load_tile,
    masked_out,
    prefetch_tile,
    store_gradients,
    store_kept_gradients,
    store_outputs,
)
from ..block.pdl import pdl_wait_then_release
from ..kernel import kernel
from .groups import (
    Position,
    correct_if_few,
    first_plane,
    groups_in_block,
    leads_channel,
    locate_share,
    locate_thread,
    publish_share,
    weigh_sums,
)
from .tiling import first_value, sample_of, tile_moments, tile_sums


@kernel(
    vectors=16,
    access=("vector", "ragged"),
    unfused_access=("vector", "ragged"),
    reduces=Moments,
    grouped_access=("vector", "ragged"),
    loads_residual=True,
    persistent=True,
    prefers_dense=True,
)
def forward(
    x: Tensor,
    y: Tensor,
    residual: Tensor,
    fusion: Fusion,
    params: TrainParams,
    partials: Address,
    planes: Planes,
) -> None:
    """y = activation((x - mean) * invstd * weight + bias + residual), with the batch's statistics.

    A block owns one piece of a group, and a thread one tile of that.

    Reads x, the weight, the bias and any residual. Writes y, the saved and the running statistics,
    and after a residual the sign mask. Blocks exchange Moments through `partials`, which starts
    cleared.
    """
    refs, xs = registers(VECS_PER_THREAD, masked_out()), registers(VECS_PER_THREAD, no_vector())
    first, step = i32(cuda.blockIdx.y * groups_in_block(planes)), groups_at_once(planes)
    locate_share(refs, planes, locate_thread(first, planes))
    prefetch_tile(x, refs)
    pdl_wait_then_release()
    for first_group in range32(first, planes.groups, step):
        position = locate_thread(first_group, planes)
        locate_share(refs, planes, position)
        load_tile(xs, x, refs, ld_cs)
        anchor = first_value(x, planes, first_plane(position.group, planes))
        weight, bias = affine_parameters(position.channel, params)
        own = tile_moments(xs, refs, anchor)
        if RESIDUAL:
            prefetch_tile(residual, refs)
        share = publish_share(own, merge_moments, no_moments(), partials, planes, position)
        share = correct_if_few(share, own, planes)
        prefetch_next(x, planes, refs, position)
        total = gather_totals(share, merge_moments, no_moments(), partials, position.group)
        statistics = batch_statistics(total, weight, bias, params)
        if position.leads_group:
            prefetch_parameters(params.running, position.channel)
            save_moments(position.group, params.saved, statistics, total)
        if leads_channel(position):
            save_parameters(position.channel, params.saved, statistics)
        coeffs = registers(VEC_SIZE, forward_coefficients(statistics))
        store_outputs(y, residual, xs, refs, coeffs, fusion)
    if not GROUPED and cuda.blockIdx.x == 0:
        update_own_running(planes, params)


@kernel(
    vectors=8,
    access=("vector", "ragged"),
    unfused_access=("vector", "ragged"),
    reduces=Sums,
    grouped_access=("vector", "ragged"),
    keeps_dz=True,
    persistent=True,
    prefers_dense=True,
)
def backward(
    x: Tensor,
    dy: Tensor,
    dx: Tensor,
    fusion: Fusion,
    params: BackwardParams,
    partials: Address,
    planes: Planes,
) -> None:
    """dx, dweight and dbias, by the formulas at `batch_norm.backward_coefficients`.

    A block owns one piece of a group, and a thread one tile each of x and dy.

    Reads x, dy, the saved statistics and any sign mask. Writes dx, any residual's gradient, and
    dweight and dbias or their terms. Blocks exchange Sums through `partials`, which starts cleared.
    """
    refs = registers(VECS_PER_THREAD, masked_out())
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    first, step = i32(cuda.blockIdx.y * groups_in_block(planes)), groups_at_once(planes)
    locate_share(refs, planes, locate_thread(first, planes))
    prefetch_tile(x, refs)
    prefetch_tile(dy, refs)
    pdl_wait_then_release()
    for first_group in range32(first, planes.groups, step):
        position = locate_thread(first_group, planes)
        locate_share(refs, planes, position)
        load_tile(xs, x, refs, ld_cs)
        load_tile(dys, dy, refs, ld_cs)
        statistics = saved_instance(position.group, position.channel, params.saved)
        fwd_coeffs = registers(VEC_SIZE, forward_coefficients(statistics))
        dzs = registers(TILE_ELEMENTS, acc_t(0))
        own = tile_sums(dzs, xs, dys, refs, fwd_coeffs[0], fusion)
        if GROUPED:
            own = weigh_sums(own, statistics, position, planes, params)
        own = publish_share(own, add_sums, no_sums(), partials, planes, position)
        prefetch_next(x, planes, refs, position)
        prefetch_next(dy, planes, refs, position)
        total = gather_totals(own, add_sums, no_sums(), partials, position.group)
        if not GROUPED and position.leads_group:
            write_parameter_gradients(position.channel, total, statistics, params)
        coeffs = registers(VEC_SIZE, gradient_coefficients(total, statistics, params))
        if KEEPS_DZ:  # the activation's derivative is worth keeping
            store_kept_gradients(dx, xs, dzs, refs, coeffs, fwd_coeffs, fusion)
        else:  # dy takes fewer registers than dz
            store_gradients(dx, xs, dys, refs, coeffs, fwd_coeffs, fusion)


def groups_at_once(planes: Planes) -> int:
    return i32(cuda.gridDim.y * groups_in_block(planes))


def prefetch_next(tensor: Tensor, planes: Planes, refs: Registers, position: Position) -> None:
    if position.group + groups_at_once(planes) < planes.groups:
        step = first_plane(groups_at_once(planes), planes)
        gaps = sample_of(position.channel + step, planes) * tensor.gap
        ahead = step * planes.inner * ITEMSIZE + gaps * VEC_BYTES
        prefetch_tile(Tensor(tensor.address + ahead, tensor.gap), refs)


def update_own_running(planes: Planes, params: TrainParams) -> None:
    """Update the running statistics of all the channels that this block has led.

    Done channel by channel, these dependent loads would hold up the whole group each time.
    """
    cuda.syncthreads()
    first = cuda.blockIdx.y + cuda.threadIdx.x * cuda.gridDim.y
    for channel in range32(first, planes.channels, cuda.blockDim.x * cuda.gridDim.y):
        update_running(channel, saved_moments(channel, params.saved), params.running)
