"""The work on a run, which is up to STRIP neighbouring elements, with what is fused into it.

`table` holds Coefficients field by field, so that each loads as a vector: one entry for each
element of the run if BY_COLUMN, and else one for all.
"""

from typing import Any

import numpy as np

from ..formulas.activations import (
    IDENTITY,
    PIECEWISE_LINEAR,
    activate,
    activation_gradient,
    is_positive,
    piecewise_linear_gradient,
)
from ..formulas.intrinsics import RESIDUAL, acc_t
from ..formulas.moments import input_gradient, normalized
from ..formulas.structs import Acc, Address, Coefficients, Fusion
from .geometry import STRIP
from .intrinsics import BY_COLUMN, KIND, load_stacked, stack_array
from .masks import FLAGS, pack_flags, unpack_flags
from .sums import element, set_element

TABLE = 4 * STRIP


def set_entry(table: Any, j: int, coefficients: Coefficients) -> None:
    table[j], table[STRIP + j], table[2 * STRIP + j], table[3 * STRIP + j] = coefficients


def entry(table: Any, j: int) -> Coefficients:
    j = j if BY_COLUMN else 0
    return Coefficients(
        load_stacked(table, j),
        load_stacked(table, STRIP + j),
        load_stacked(table, 2 * STRIP + j),
        load_stacked(table, 3 * STRIP + j),
    )


def write_outputs(
    x: Address, y: Address, start: int, length: int, table: Any, fusion: Fusion
) -> None:
    flags, slope = stack_array(FLAGS, np.uint8(0)), acc_t(fusion.slope)
    for j in range(length):
        z = normalized(element(x, start + j), entry(table, j))
        if RESIDUAL:
            z += element(fusion.residual, start + j)
            flags[j] = is_positive(z)
        set_element(y, start + j, activate(z, KIND, slope))
    if RESIDUAL and KIND == PIECEWISE_LINEAR:
        pack_flags(fusion.sign_mask, start, length, flags)


def read_flags(flags: Any, start: int, length: int, fusion: Fusion) -> None:
    if RESIDUAL and KIND == PIECEWISE_LINEAR:
        unpack_flags(fusion.sign_mask, start, length, flags)


def activation_backward(x: Acc, dy: Acc, flags: Any, j: int, forward: Any, slope: Acc) -> Acc:
    """The gradient at the activation's input, which x or else the flag gives away."""
    if KIND == IDENTITY:
        return dy
    if RESIDUAL:
        return piecewise_linear_gradient(dy, flags[j] != 0, slope)
    return activation_gradient(dy, normalized(x, entry(forward, j)), KIND, slope)


def write_gradients(
    x: Address,
    dy: Address,
    dx: Address,
    start: int,
    length: int,
    table: Any,
    forward: Any,
    fusion: Fusion,
) -> None:
    flags, slope = stack_array(FLAGS, np.uint8(0)), acc_t(fusion.slope)
    read_flags(flags, start, length, fusion)
    for j in range(length):
        value = element(x, start + j)
        dz = activation_backward(value, element(dy, start + j), flags, j, forward, slope)
        set_element(dx, start + j, input_gradient(value, dz, entry(table, j), entry(forward, j)))
        if RESIDUAL:
            set_element(fusion.residual, start + j, dz)
