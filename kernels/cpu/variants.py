"""A variant is everything that changes a CPU kernel's machine code. This lists them all."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from ..activations import IDENTITY, KINKED, activations
from ..dtypes import Dtype
from ..steps import STEPS, kernel_for
from ..target import Fused
from . import interleaved, per_channel, planar
from .kernel import CpuKernel

FUSIONS: list[tuple[Fused, int]] = [
    ("plain", IDENTITY),
    ("residual", IDENTITY),
    ("residual", KINKED),
]
FUSIONS += [("activation", each.kind) for name, each in activations(0).items() if name]


class Variant(NamedTuple):
    kernel: CpuKernel
    dtype: str
    step: Any = None
    fused: Fused = "plain"
    kind: int = IDENTITY

    @property
    def name(self) -> str:
        parts = self.kernel.name, self.step and self.step.__name__, self.dtype, self.fused
        return "_".join(filter(None, (*parts, str(self.kind))))


def step_variant(step: Any, dtype: Dtype) -> Variant:
    return Variant(kernel_for(step, per_channel), dtype.real.name, step)


def all_variants(dtypes: Iterable[Dtype]) -> list[Variant]:
    variants = []
    for dtype, layout in product(dtypes, (planar, interleaved)):
        fusing = layout.gradient_sums, layout.normalize, layout.input_gradient
        variants.append(Variant(layout.moments, dtype.name))
        variants += [Variant(k, dtype.name, None, *f) for k, f in product(fusing, FUSIONS)]
        variants += [step_variant(step, dtype) for step in STEPS]
    return list(dict.fromkeys(variants))
