"""The work on one vector: the elementwise formulas, and what is fused with them.

`coefficients` and `forward` have an entry for each lane. Which activation runs is a run-time
value, but the same for all threads, so each branch on it is taken once for the whole vector.
"""

from ...formulas.activations import (
    IDENTITY,
    KINKED,
    kinked,
    kinked_derivative,
    passes,
    smooth,
    smooth_derivative,
)
from ...formulas.intrinsics import FUSED, RECOMPUTES, RESIDUAL, real
from ...formulas.moments import input_gradient, normalized
from ...formulas.structs import Fusion
from .intrinsics import WIDTH, Registers, Vector, lane, narrow, pack, registers, unrolled


def output_vector(
    x: Vector, residual: Vector, coefficients: Registers, fusion: Fusion
) -> tuple[Vector, int]:
    """y, and after a residual the mask of the lanes that pass the kink."""
    z, passed = registers(WIDTH, real(0)), narrow(0)
    for j in unrolled(WIDTH):
        z[j] = normalized(lane(x, j), coefficients[j])
        if RESIDUAL:
            z[j] += lane(residual, j)
            passed = narrow(passed | (1 << j if passes(z[j]) else 0))
    if FUSED and fusion.kind == KINKED:
        for j in unrolled(WIDTH):
            z[j] = kinked(z[j], real(fusion.slope))
    elif RECOMPUTES and fusion.kind != IDENTITY:
        for j in unrolled(WIDTH):
            z[j] = smooth(z[j], fusion.kind)
    return pack(z), passed


def undo_activation(
    dz: Registers, x: Vector, dy: Vector, passed: int, forward: Registers, fusion: Fusion
) -> None:
    """Fill `dz`, the gradient at the activation's input, which x or else `passed` gives away."""
    for j in unrolled(WIDTH):
        dz[j] = lane(dy, j)
    if RESIDUAL:
        for j in unrolled(WIDTH):
            dz[j] *= kinked_derivative(passed & (1 << j) != 0, real(fusion.slope))
    elif RECOMPUTES and fusion.kind == KINKED:
        for j in unrolled(WIDTH):
            z = normalized(lane(x, j), forward[j])
            dz[j] *= kinked_derivative(passes(z), real(fusion.slope))
    elif RECOMPUTES and fusion.kind != IDENTITY:
        for j in unrolled(WIDTH):
            dz[j] *= smooth_derivative(normalized(lane(x, j), forward[j]), fusion.kind)


def gradient_vector(x: Vector, dz: Registers, coefficients: Registers) -> Vector:
    dx = registers(WIDTH, real(0))
    for j in unrolled(WIDTH):
        dx[j] = input_gradient(lane(x, j), dz[j], coefficients[j])
    return pack(dx)


def first_lanes(count: int) -> int:
    """The mask of the first `count` lanes; `count` may be below 0 or above WIDTH."""
    return narrow((1 << min(max(narrow(count), narrow(0)), narrow(WIDTH))) - 1)
