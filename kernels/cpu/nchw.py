"""The four passes for NCHW data. Each does parts `first` to `last`, a run at a time.

A run is some neighbouring elements of one plane.
"""

import numpy as np

from ..formulas.batch_norm import forward_from_backward, recompute_forward
from ..formulas.intrinsics import acc_t, load_record
from ..formulas.moments import no_coefficients
from ..formulas.structs import Address, Fusion, Partials, Sums
from .epilogue import (
    TABLE,
    activation_backward,
    entry,
    read_flags,
    set_entry,
    write_gradients,
    write_outputs,
)
from .geometry import STRIP, Parts, part_at
from .intrinsics import add_in_any_order, stack_array
from .kernel import kernel
from .masks import FLAGS
from .sums import (
    NO_MOMENTS,
    NO_SUMS,
    add_gradient_sums,
    add_moments,
    clear_part,
    element,
    moments_of_run,
    record_of,
)


@kernel()
def moments(first: int, last: int, x: Address, partials: Partials, parts: Parts) -> None:
    """Partial (count, mean, M2) of each channel, from x to `partials`, for a range of parts."""
    for number in range(first, last):
        part = part_at(parts, number)
        clear_part(partials, part, 0, parts.channels, NO_MOMENTS)
        start, end = part.start, part.end
        while start < end:
            channel, stop = run_from(parts, start, end)
            more = moments_of_run(x, start, stop)
            add_moments(partials, record_of(partials, part, channel), more)
            start = stop


@kernel()
def gradient_sums(
    first: int,
    last: int,
    x: Address,
    dy: Address,
    means: Address,
    fusion: Fusion,
    partials: Partials,
    parts: Parts,
) -> None:
    """Partial sums of dz and dz * (x - mean), from x and dy to `partials`, for a range of parts."""
    forward, flags = stack_array(TABLE, acc_t(0)), stack_array(FLAGS, np.uint8(0))
    for number in range(first, last):
        part = part_at(parts, number)
        clear_part(partials, part, 0, parts.channels, NO_SUMS)
        start, end = part.start, part.end
        while start < end:
            channel, stop = run_from(parts, start, end)
            set_entry(forward, 0, recompute_forward(part.instance + channel, means, fusion))
            read_flags(flags, start, stop - start, fusion)
            mean, total, weighted = np.float64(entry(forward, 0).centre), 0.0, 0.0
            for j in range(stop - start):
                value, gradient = element(x, start + j), element(dy, start + j)
                dz = np.float64(
                    activation_backward(value, gradient, flags, j, forward, acc_t(fusion.slope))
                )
                total = add_in_any_order(total, dz)
                weighted = add_in_any_order(weighted, dz * (value - mean))
            add_gradient_sums(partials, record_of(partials, part, channel), Sums(total, weighted))
            start = stop


@kernel()
def normalize(
    first: int,
    last: int,
    x: Address,
    y: Address,
    coefficients: Address,
    fusion: Fusion,
    parts: Parts,
) -> None:
    """y = activation((x - centre) * scale + shift + residual), for a range of parts."""
    table = stack_array(TABLE, acc_t(0))
    for number in range(first, last):
        start, end, instance, _ = part_at(parts, number)
        while start < end:
            channel, stop = run_from(parts, start, end)
            set_entry(table, 0, load_record(coefficients, instance + channel, no_coefficients()))
            write_outputs(x, y, start, stop - start, table, fusion)
            start = stop


@kernel()
def input_gradient(
    first: int,
    last: int,
    x: Address,
    dy: Address,
    dx: Address,
    coefficients: Address,
    fusion: Fusion,
    parts: Parts,
) -> None:
    """dx = (dz - shift - (x - centre) * slope) * scale, for a range of parts."""
    table, forward = stack_array(TABLE, acc_t(0)), stack_array(TABLE, acc_t(0))
    for number in range(first, last):
        start, end, instance, _ = part_at(parts, number)
        while start < end:
            channel, stop = run_from(parts, start, end)
            own = load_record(coefficients, instance + channel, no_coefficients())
            set_entry(table, 0, own)
            set_entry(forward, 0, forward_from_backward(own, instance + channel, fusion))
            write_gradients(x, dy, dx, start, stop - start, table, forward, fusion)
            start = stop


def run_from(parts: Parts, start: int, end: int) -> tuple[int, int]:
    """The channel of element `start`, and where its run stops."""
    plane = start // parts.inner
    return plane % parts.channels, min((plane + 1) * parts.inner, start + STRIP, end)
