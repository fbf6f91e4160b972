"""The activations that can be fused, for the GPU and the CPU.

They come in two families. A piecewise linear one is z above 0 and `slope * z` elsewhere. A smooth
one is z times a gate, n / (n + c), where n and c are simple functions of exp(z).
"""

from typing import NamedTuple

from .intrinsics import acc_t, fast_div, fast_exp
from .structs import Acc

IDENTITY, PIECEWISE_LINEAR, SILU, MISH = range(4)
SATURATED = 40  # above this every gate is 1, even in float64, and exp(2z) still fits in float32


class Activation(NamedTuple):
    kind: int
    slope: float

    @property
    def takes_residual(self) -> bool:
        """The backward then has only the sign mask, so the activation must be piecewise linear."""
        return self.kind in (IDENTITY, PIECEWISE_LINEAR)


NO_ACTIVATION = Activation(IDENTITY, 1.0)


def activations(negative_slope: float) -> dict[str | None, Activation]:
    return {
        None: NO_ACTIVATION,
        "relu": Activation(PIECEWISE_LINEAR, 0.0),
        "leaky_relu": Activation(PIECEWISE_LINEAR, negative_slope),
        "silu": Activation(SILU, 0.0),
        "mish": Activation(MISH, 0.0),
    }


NAMES = tuple(name for name in activations(0.0) if name)


def is_positive(z: Acc) -> bool:
    """NaN counts as positive, so that ReLU does not hide it."""
    return not z <= acc_t(0)


def piecewise_linear(z: Acc, slope: Acc) -> Acc:
    below = z * slope if slope else acc_t(0)  # ReLU of minus infinity is 0
    return z if is_positive(z) else below


def piecewise_linear_derivative(positive: bool, slope: Acc) -> Acc:
    return acc_t(1) if positive else slope


def smooth(z: Acc, kind: int) -> Acc:
    value, _ = gate(saturate(z), kind)
    return z * value


def smooth_derivative(z: Acc, kind: int) -> Acc:
    z = saturate(z)
    value, slope = gate(z, kind)
    return value + z * slope


def saturate(z: Acc) -> Acc:
    return acc_t(SATURATED) if z > acc_t(SATURATED) else z


def gate(z: Acc, kind: int) -> tuple[Acc, Acc]:
    """sigmoid(z) for SiLU or tanh(softplus(z)) for Mish, and its derivative."""
    e = fast_exp(z)
    n, n_slope, c = e, e, acc_t(1)
    if kind == MISH:
        n, n_slope, c = e * (e + acc_t(2)), acc_t(2) * e * (e + acc_t(1)), acc_t(2)
    share = fast_div(acc_t(1), n + c)
    return n * share, n_slope * share * (c * share)
