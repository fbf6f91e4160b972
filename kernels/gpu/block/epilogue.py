"""The epilogue on one vector: the elementwise formulas, with the activation and the residual.

`coefficients` and `forward` have an entry for each element. A persistent kernel has a variant for
each kind of activation. In the others the kind is a run-time value, the same for all threads, so
each branch on it is taken once for the whole vector.
"""

from ...formulas.activations import (
    KINDS,
    PIECEWISE_LINEAR,
    activate,
    activation_gradient,
    is_positive,
    piecewise_linear_gradient,
)
from ...formulas.intrinsics import RECOMPUTES, RESIDUAL, acc_t
from ...formulas.moments import input_gradient, normalized
from ...formulas.structs import Fusion
from .intrinsics import (
    ACTIVATION,
    ANY_ACTIVATION,
    VEC_SIZE,
    Registers,
    Vector,
    element,
    i32,
    pack,
    registers,
    unrolled,
)


def is_kind(kind: int, fusion: Fusion) -> bool:
    """Whether it is this call's. For a kind that the variant does not serve, a constant False."""
    if RESIDUAL:
        return kind == PIECEWISE_LINEAR and kind == fusion.kind
    return RECOMPUTES and kind == (fusion.kind if ACTIVATION == ANY_ACTIVATION else ACTIVATION)


def output_vector(
    x: Vector, residual: Vector, coefficients: Registers, fusion: Fusion
) -> tuple[Vector, int]:
    """y, and after a residual a bit for each element whose activation had a positive input."""
    z, positive = registers(VEC_SIZE, acc_t(0)), i32(0)
    for j in unrolled(VEC_SIZE):
        z[j] = normalized(element(x, j), coefficients[j])
        if RESIDUAL:
            z[j] += element(residual, j)
            positive = i32(positive | (1 << j if is_positive(z[j]) else 0))
    for kind in unrolled(KINDS):
        if is_kind(kind, fusion):
            for j in unrolled(VEC_SIZE):
                z[j] = activate(z[j], kind, acc_t(fusion.slope))
    return pack(z), positive


def activation_backward(
    dz: Registers, x: Vector, dy: Vector, positive: int, forward: Registers, fusion: Fusion
) -> None:
    """Fill `dz`, the gradient at the activation's input.

    That input is recomputed from x with the `forward` coefficients. After a residual it cannot be,
    and the sign bits in `positive` decide.
    """
    for j in unrolled(VEC_SIZE):
        dz[j] = element(dy, j)
    if RESIDUAL:
        for j in unrolled(VEC_SIZE):
            dz[j] = piecewise_linear_gradient(dz[j], positive & (1 << j) != 0, acc_t(fusion.slope))
        return
    for kind in unrolled(KINDS):
        if is_kind(kind, fusion):
            for j in unrolled(VEC_SIZE):
                z = normalized(element(x, j), forward[j])
                dz[j] = activation_gradient(dz[j], z, kind, acc_t(fusion.slope))


def gradient_vector(
    x: Vector, dz: Registers, coefficients: Registers, forward: Registers
) -> Vector:
    dx = registers(VEC_SIZE, acc_t(0))
    for j in unrolled(VEC_SIZE):
        dx[j] = input_gradient(element(x, j), dz[j], coefficients[j], forward[j])
    return pack(dx)


def first_elements(count: int) -> int:
    """The mask of the first `count` elements; `count` may be below 0 or above VEC_SIZE."""
    return i32((1 << min(max(i32(count), i32(0)), i32(VEC_SIZE))) - 1)
