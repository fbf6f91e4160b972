"""Group norm of a matrix or of small planes, in one launch with no exchange between blocks.

persistent.py gives each plane threads of its own, which wastes most of them on a plane of a few
values. Here a group is simply some neighbouring vectors of a sample, with a thread for each, all in
one block. A thread keeps its place from sample to sample. So it reads its weights once, and adds up
its terms of dweight and dbias in registers.
"""

from typing import NamedTuple

from ...formulas.batch_norm import (
    F32,
    batch_statistics,
    forward_coefficients,
    read,
    save_moments,
    save_parameters,
    saved_instance,
    saved_value,
    weight_gradient,
)
from ...formulas.group_norm import group_coefficients, no_statistics, of_channel, weighted
from ...formulas.intrinsics import RESIDUAL, acc_t, fast_div, load_scalar, store_record
from ...formulas.moments import (
    add_deviation,
    add_sums,
    moments_about,
    no_coefficients,
    no_deviations,
    no_moments,
    no_sums,
    sums_of,
)
from ...formulas.structs import (
    BIAS,
    WEIGHT,
    Acc,
    BackwardParams,
    ChannelStats,
    Deviations,
    Fusion,
    Parameter,
    StatsPtr,
    Sums,
    TrainParams,
)
from ..block.epilogue import activation_backward, first_elements
from ..block.geometry import SmallGroups, Tensor
from ..block.intrinsics import (
    CODE,
    TILE_ELEMENTS,
    VEC_BYTES,
    VEC_SIZE,
    VECS_PER_THREAD,
    Registers,
    Vector,
    cuda,
    divmod_u32,
    element,
    i32,
    ld_cs,
    no_vector,
    range32,
    registers,
    unrolled,
    vector_index,
)
from ..block.load_store import (
    VectorRef,
    address_of,
    load_signs,
    load_tile,
    masked_out,
    prefetch_tile,
    store_gradient,
    store_output,
)
from ..block.pdl import pdl_wait_then_release
from ..block.reduce import add, all_reduce_each
from ..kernel import kernel
from ..nhwc.tiling import locate_columns


class Place(NamedTuple):
    """What a thread works on: one vector of each sample in its part of the batch."""

    part: int
    group: int  # within a sample
    lane: int  # among the group's threads
    vector: int  # within a sample
    works: bool  # it is not left over


@kernel(vectors=4, access=("vector",), grouped_access=("vector",), persistent=True, batches=False)
def forward(
    x: Tensor, y: Tensor, residual: Tensor, fusion: Fusion, params: TrainParams, groups: SmallGroups
) -> None:
    """y = activation((x - mean) * invstd * weight + bias + residual), with each group's statistics.

    A block owns one group or several, in a part of the batch. A thread's tile is its own vector
    in each of a few samples.

    Reads x, the weight, the bias and any residual. Writes y, the saved statistics, and after a
    residual the sign mask.
    """
    place, refs = locate_thread(groups), registers(VECS_PER_THREAD, masked_out())
    xs, residuals = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    channels, unused = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, i32(0))
    locate_columns(channels, unused, place.vector, groups.inner, groups.channels)
    prefetch_samples(x, groups, place, 0)
    pdl_wait_then_release()
    weights, biases = registers(VEC_SIZE, acc_t(1)), registers(VEC_SIZE, acc_t(0))
    read_each(weights, params.weight, channels)
    read_each(biases, params.bias, channels)
    for tile in range32(0, groups.tiles, 1):
        locate_samples(refs, groups, place, tile)
        load_tile(xs, x, refs, ld_cs)
        if RESIDUAL:
            load_tile(residuals, residual, refs, ld_cs)
        prefetch_samples(x, groups, place, tile + 1)
        moments = registers(VECS_PER_THREAD, no_moments())
        group_moments(moments, x, xs, refs, groups, place)
        for k in unrolled(VECS_PER_THREAD):
            if refs[k].mask:
                statistics = batch_statistics(moments[k], acc_t(1), acc_t(0), params)
                if place.lane == 0:
                    number = group_number(refs[k], groups, place)
                    save_moments(number, params.saved, statistics, moments[k])
                coeffs = registers(VEC_SIZE, no_coefficients())
                set_forward(coeffs, statistics, weights, biases)
                store_output(y, xs[k], residuals[k], refs[k], coeffs, fusion)
    if place.works and place.part == 0:
        save_own_parameters(weights, biases, params.saved, groups, place)


@kernel(vectors=3, access=("vector",), grouped_access=("vector",), persistent=True, batches=False)
def backward(
    x: Tensor, dy: Tensor, dx: Tensor, fusion: Fusion, params: BackwardParams, groups: SmallGroups
) -> None:
    """dx, by the formulas at `group_norm.group_coefficients`, and the terms of dweight and dbias.

    A block owns one group or several, in a part of the batch. A thread's tile is its own vector
    in each of a few samples, of x and of dy.

    Reads x, dy, the saved statistics and any sign mask. Writes dx, any residual's gradient, and the
    terms, one for each part of the batch and each element of a sample.
    """
    place, refs = locate_thread(groups), registers(VECS_PER_THREAD, masked_out())
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    channels, unused = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, i32(0))
    locate_columns(channels, unused, place.vector, groups.inner, groups.channels)
    prefetch_samples(x, groups, place, 0)
    prefetch_samples(dy, groups, place, 0)
    pdl_wait_then_release()
    weights, biases = registers(VEC_SIZE, acc_t(0)), registers(VEC_SIZE, acc_t(0))
    for j in unrolled(VEC_SIZE):
        weights[j] = saved_value(params.saved, WEIGHT, channels[j])
        biases[j] = saved_value(params.saved, BIAS, channels[j])
    terms = registers(VEC_SIZE, no_sums())
    fwd_coeffs, dz = registers(VEC_SIZE, no_coefficients()), registers(VEC_SIZE, acc_t(0))
    for tile in range32(0, groups.tiles, 1):
        locate_samples(refs, groups, place, tile)
        load_tile(xs, x, refs, ld_cs)
        load_tile(dys, dy, refs, ld_cs)
        statistics = registers(VECS_PER_THREAD, no_statistics())
        recall_statistics(statistics, refs, params.saved, groups, place)
        signs = registers(VECS_PER_THREAD, i32(0))
        load_signs(signs, refs, fusion)
        prefetch_samples(x, groups, place, tile + 1)
        prefetch_samples(dy, groups, place, tile + 1)

        # Reduce.
        totals, dzs = registers(VECS_PER_THREAD, no_sums()), registers(TILE_ELEMENTS, acc_t(0))
        for k in unrolled(VECS_PER_THREAD):
            if refs[k].mask:
                set_forward(fwd_coeffs, statistics[k], weights, biases)
                activation_backward(dz, xs[k], dys[k], signs[k], fwd_coeffs, fusion)
                totals[k] = weigh_vector(terms, xs[k], dz, statistics[k], weights)
                for j in unrolled(VEC_SIZE):
                    dzs[k * VEC_SIZE + j] = dz[j]
        all_reduce_each(totals, add_sums, groups.lanes)

        # Write.
        for k in unrolled(VECS_PER_THREAD):
            if refs[k].mask:
                set_forward(fwd_coeffs, statistics[k], weights, biases)
                coeffs = registers(VEC_SIZE, group_coefficients(totals[k], statistics[k], params))
                for j in unrolled(VEC_SIZE):
                    dz[j] = dzs[k * VEC_SIZE + j]
                store_gradient(dx, xs[k], dz, refs[k], coeffs, fwd_coeffs, fusion)
    if params.terms and place.works:
        first = (place.part * sample_vectors(groups) + place.vector) * VEC_SIZE
        for j in unrolled(VEC_SIZE):
            store_record(params.terms, first + j, terms[j])


def locate_thread(groups: SmallGroups) -> Place:
    thread = i32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    through_parts, lane = divmod_u32(thread, groups.lanes)
    part, group = divmod_u32(through_parts, groups.per_sample)
    works = (lane < i32(groups.vectors)) & (part < i32(groups.parts))
    return Place(i32(part), i32(group), i32(lane), i32(group * groups.vectors + lane), works)


def sample_vectors(groups: SmallGroups) -> int:
    return i32(groups.per_sample * groups.vectors)


def locate_samples(refs: Registers, groups: SmallGroups, place: Place, tile: int) -> None:
    """The parts take the samples in turn, a tile at a time."""
    first = i32((tile * groups.parts + place.part) * VECS_PER_THREAD)
    own, length = vector_index(place.vector), vector_index(sample_vectors(groups))
    for k in unrolled(VECS_PER_THREAD):
        sample = vector_index(first + k)
        exists = place.works & (sample < vector_index(groups.samples))
        refs[k] = VectorRef(own, sample, length, first_elements(VEC_SIZE) if exists else i32(0))


def prefetch_samples(tensor: Tensor, groups: SmallGroups, place: Place, tile: int) -> None:
    refs = registers(VECS_PER_THREAD, masked_out())
    locate_samples(refs, groups, place, tile)
    prefetch_tile(tensor, refs)


def group_number(ref: VectorRef, groups: SmallGroups, place: Place) -> int:
    """Through all the samples."""
    return i32(ref.row * groups.per_sample + place.group)


def read_each(values: Registers, parameter: Parameter, channels: Registers) -> None:
    """The usual dtype has a branch to itself, so that its loads are in flight together."""
    if parameter.code == F32:
        for j in unrolled(VEC_SIZE):
            values[j] = acc_t(load_scalar(parameter.address, channels[j], F32))
    else:
        for j in unrolled(VEC_SIZE):
            values[j] = read(parameter, channels[j], values[j])


def save_own_parameters(
    weights: Registers, biases: Registers, saved: StatsPtr, groups: SmallGroups, place: Place
) -> None:
    """Of the channels that begin in this thread's vector."""
    channels, positions = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, i32(0))
    locate_columns(channels, positions, place.vector, groups.inner, groups.channels)
    for j in unrolled(VEC_SIZE):
        if positions[j] == 0:
            save_parameters(channels[j], saved, of_channel(no_statistics(), weights[j], biases[j]))


def recall_statistics(
    statistics: Registers, refs: Registers, saved: StatsPtr, groups: SmallGroups, place: Place
) -> None:
    for k in unrolled(VECS_PER_THREAD):
        if refs[k].mask:
            statistics[k] = saved_instance(group_number(refs[k], groups, place), 0, saved)


def set_forward(
    coeffs: Registers, group: ChannelStats, weights: Registers, biases: Registers
) -> None:
    for j in unrolled(VEC_SIZE):
        coeffs[j] = forward_coefficients(of_channel(group, weights[j], biases[j]))


def group_moments(
    moments: Registers, x: Tensor, xs: Registers, refs: Registers, groups: SmallGroups, place: Place
) -> None:
    """In each sample of the tile, two passes: a rough mean, then the deviations from it. All call.

    The first pass starts from the group's first value, so a constant group's mean is exact.
    """
    size = acc_t(i32(groups.vectors * VEC_SIZE))
    pivots, totals = registers(VECS_PER_THREAD, acc_t(0)), registers(VECS_PER_THREAD, acc_t(0))
    for k in unrolled(VECS_PER_THREAD):
        if refs[k].mask:
            start = address_of(x, refs[k]) - place.lane * VEC_BYTES
            pivots[k] = acc_t(load_scalar(start, 0, CODE))
    for k in unrolled(VECS_PER_THREAD):
        totals[k] = deviations(xs[k], pivots[k]).total  # 0 where the vector is masked out
    all_reduce_each(totals, add, groups.lanes)
    sums = registers(VECS_PER_THREAD, no_deviations())
    for k in unrolled(VECS_PER_THREAD):
        if refs[k].mask:
            pivots[k] += fast_div(totals[k], size)
            sums[k] = deviations(xs[k], pivots[k])
    all_reduce_each(sums, add_deviations, groups.lanes)
    for k in unrolled(VECS_PER_THREAD):
        moments[k] = moments_about(pivots[k], size, sums[k].total, sums[k].squares)


def deviations(x: Vector, pivot: Acc) -> Deviations:
    sums = no_deviations()
    for j in unrolled(VEC_SIZE):
        sums = add_deviation(sums, element(x, j), pivot)
    return sums


def add_deviations(a: Deviations, b: Deviations) -> Deviations:
    return Deviations(a.total + b.total, a.squares + b.squares)


def weigh_vector(
    terms: Registers, x: Vector, dz: Registers, group: ChannelStats, weights: Registers
) -> Sums:
    """What a vector adds to its group's total. It also adds to each element's `terms`."""
    total = no_sums()
    for j in unrolled(VEC_SIZE):
        own = sums_of(element(x, j), dz[j], group.mean)
        terms[j] = add_sums(terms[j], Sums(own.dy, weight_gradient(own, group)))
        total = add_sums(total, weighted(own, of_channel(group, weights[j], acc_t(0))))
    return total
