"""The activation of one value.

A variant for one kind drops the others' code. The rest select among all four, since with a branch
for each value the compiler would stop unrolling, and the registers would go to memory.
"""

from ...formulas.activations import (
    HARDSWISH,
    PIECEWISE_LINEAR,
    RELU6,
    SILU,
    activate,
    activation_gradient,
)
from ...formulas.intrinsics import acc_t
from ...formulas.structs import Acc, Fusion
from ..block.epilogue import is_kind

KINDS = PIECEWISE_LINEAR, RELU6, SILU, HARDSWISH  # no activation is the first with a slope of 1


def activated(z: Acc, fusion: Fusion) -> Acc:
    slope = acc_t(fusion.slope)
    return chosen(
        activate(z, PIECEWISE_LINEAR, slope),
        activate(z, RELU6, slope),
        activate(z, SILU, slope),
        activate(z, HARDSWISH, slope),
        fusion,
    )


def before_activation(gradient: Acc, z: Acc, fusion: Fusion) -> Acc:
    """The gradient at the activation's input, from that at its output."""
    slope = acc_t(fusion.slope)
    return chosen(
        activation_gradient(gradient, z, PIECEWISE_LINEAR, slope),
        activation_gradient(gradient, z, RELU6, slope),
        activation_gradient(gradient, z, SILU, slope),
        activation_gradient(gradient, z, HARDSWISH, slope),
        fusion,
    )


def chosen(linear: Acc, relu6: Acc, silu: Acc, hardswish: Acc, fusion: Fusion) -> Acc:
    value = relu6 if is_kind(RELU6, fusion) else linear
    value = silu if is_kind(SILU, fusion) else value
    return hardswish if is_kind(HARDSWISH, fusion) else value
