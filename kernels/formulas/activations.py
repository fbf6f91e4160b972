"""The activations that can be fused, for the GPU and the CPU.

They come in two families. A kinked one is z above 0 and `slope * z` elsewhere. A smooth one is z
times a gate, n / (n + c), where n and c are simple functions of exp(z).
"""

from typing import NamedTuple

from .intrinsics import exponential, quotient, real
from .structs import Real

IDENTITY, KINKED, SILU, MISH = range(4)
SATURATED = 40  # above this every gate is 1, even in float64, and exp(2z) still fits in float32


class Activation(NamedTuple):
    kind: int
    slope: float

    @property
    def takes_residual(self) -> bool:
        """After a residual, the backward has one bit to go by."""
        return self.kind in (IDENTITY, KINKED)


NO_ACTIVATION = Activation(IDENTITY, 1.0)


def activations(negative_slope: float) -> dict[str | None, Activation]:
    return {
        None: NO_ACTIVATION,
        "relu": Activation(KINKED, 0.0),
        "leaky_relu": Activation(KINKED, negative_slope),
        "silu": Activation(SILU, 0.0),
        "mish": Activation(MISH, 0.0),
    }


NAMES = tuple(name for name in activations(0.0) if name)


def passes(z: Real) -> bool:
    """Which side of the kink z is on. NaN passes, so that it is not hidden."""
    return not z <= real(0)


def kinked(z: Real, slope: Real) -> Real:
    below = z * slope if slope else real(0)  # ReLU of minus infinity is 0
    return z if passes(z) else below


def kinked_derivative(passed: bool, slope: Real) -> Real:
    return real(1) if passed else slope


def smooth(z: Real, kind: int) -> Real:
    value, _ = gate(saturate(z), kind)
    return z * value


def smooth_derivative(z: Real, kind: int) -> Real:
    z = saturate(z)
    value, slope = gate(z, kind)
    return value + z * slope


def saturate(z: Real) -> Real:
    return real(SATURATED) if z > real(SATURATED) else z


def gate(z: Real, kind: int) -> tuple[Real, Real]:
    """sigmoid(z) for SiLU or tanh(softplus(z)) for Mish, and its derivative."""
    e = exponential(z)
    n, n_slope, c = e, e, real(1)
    if kind == MISH:
        n, n_slope, c = e * (e + real(2)), real(2) * e * (e + real(1)), real(2)
    share = quotient(real(1), n + c)
    return n * share, n_slope * share * (c * share)
