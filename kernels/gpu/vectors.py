"""The elementwise formulas, on a vector at a time. `coefficients` has an entry for each lane."""

from ..formulas import input_gradient, normalized
from ..target import real
from .holes import WIDTH, Registers, Vector, lane, narrow, pack, registers


def normalized_vector(x: Vector, coefficients: Registers) -> Vector:
    y = registers(WIDTH, real(0))
    for j in range(WIDTH):
        y[j] = normalized(lane(x, j), coefficients[j])
    return pack(y)


def gradient_vector(x: Vector, dy: Vector, coefficients: Registers) -> Vector:
    dx = registers(WIDTH, real(0))
    for j in range(WIDTH):
        dx[j] = input_gradient(lane(x, j), lane(dy, j), coefficients[j])
    return pack(dx)


def first_lanes(count: int) -> int:
    """The mask of the first `count` lanes; `count` may be below 0 or above WIDTH."""
    return narrow((1 << min(max(narrow(count), narrow(0)), narrow(WIDTH))) - 1)
