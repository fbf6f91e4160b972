"""A variant is everything that changes a CPU kernel's machine code. This lists them all."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from ...dtypes import Dtype
from ...formulas.activations import IDENTITY, KINKED, activations
from ...formulas.finalizers import STEPS, kernel_for
from ...formulas.intrinsics import Fused
from .. import finalize, nchw, nhwc
from ..kernel import CpuKernel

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
    return Variant(kernel_for(step, finalize), dtype.real.name, step)


def all_variants(dtypes: Iterable[Dtype]) -> list[Variant]:
    variants = []
    for dtype, layout in product(dtypes, (nchw, nhwc)):
        fusing = layout.gradient_sums, layout.normalize, layout.input_gradient
        variants.append(Variant(layout.moments, dtype.name))
        variants += [Variant(k, dtype.name, None, *f) for k, f in product(fusing, FUSIONS)]
        variants += [step_variant(step, dtype) for step in STEPS]
    return list(dict.fromkeys(variants))
