"""The arguments of our operators, and the two records that they stand for."""

from collections.abc import Sequence
from typing import Any

from ...spec import NormSpec, Operands, Ranks

# The first fields of `Operands` and of `NormSpec`, in their order. A test holds them to that.
OPERANDS = (
    "Tensor x",  # (N, C, ...)
    "Tensor? weight",  # (C,)
    "Tensor? bias",  # (C,)
    "Tensor? running_mean",  # (C,)
    "Tensor? running_var",  # (C,)
    "Tensor? residual",  # like x
    "Tensor? totals",  # (ranks * C * 4,)
    "Tensor? filters",  # (C, 1, K, K)
)
SPEC = (
    *("str norm", "bool training", "float momentum", "float eps"),
    *("str? activation", "float negative_slope", "int? num_groups", "int stride"),
)
RANKS = "str? group_name=None", "int size=0", "bool through_host=False"  # last, and only in `NORM`
GRADIENT_OPERANDS = (
    "Tensor dy",  # like x
    "Tensor x",
    "Tensor table",  # (STATISTICS_ROWS, a column for each channel or group), from the forward
)


def pack(spec: NormSpec, operands: Operands) -> tuple[Any, ...]:
    return *operands[: len(OPERANDS)], *spec[: len(SPEC)], *(spec.ranks or ())


def unpack(arguments: Sequence[Any]) -> tuple[NormSpec, Operands]:
    end = len(OPERANDS) + len(SPEC)
    spec = NormSpec(*arguments[len(OPERANDS) : end])
    if len(arguments) > end:  # torch leaves out the last arguments if they have their defaults
        spec = spec._replace(ranks=Ranks(*arguments[end:]))
    return spec, Operands(*arguments[: len(OPERANDS)])
