"""All the CPU kernels that there can be, for compiling them ahead of time."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from ..activations import IDENTITY, KINKED, activations
from ..dtypes import FLOATS, Dtype
from ..operands import cpu_passes
from ..steps import STEPS, kernel_for
from ..target import Fused

FUSIONS: list[tuple[Fused, int]] = [
    ("plain", IDENTITY),
    ("residual", IDENTITY),
    ("residual", KINKED),
]
FUSIONS += [("activation", each.kind) for name, each in activations(0).items() if name]


class Variant(NamedTuple):
    kernel: str
    dtype: str
    step: str = ""
    fused: Fused = "plain"
    kind: int = IDENTITY

    def add_to_cache(self) -> None:
        cpu_passes()  # it imports Numba, which listing can do without, or says why it cannot
        from .compiler import compiled

        compiled(self.kernel, FLOATS[self.dtype], self.step, self.fused, self.kind)


def all_variants(dtypes: Iterable[Dtype]) -> list[Variant]:
    variants = []
    for dtype, family in product(dtypes, ("planar", "interleaved")):
        variants.append(Variant(f"{family}.moments", dtype.name))
        for name, fusion in product(("gradient_sums", "normalize", "input_gradient"), FUSIONS):
            variants.append(Variant(f"{family}.{name}", dtype.name, "", *fusion))
        variants += [
            Variant(kernel_for(step), dtype.real.name, name) for name, step in STEPS.items()
        ]
    return list(dict.fromkeys(variants))
