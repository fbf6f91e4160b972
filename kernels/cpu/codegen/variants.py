"""A variant is everything that changes a CPU kernel's machine code. This lists them all."""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from ...dtypes import Dtype
from ...formulas.activations import IDENTITY, PIECEWISE_LINEAR, activations
from ...formulas.finalizers import FINALIZERS, kernel_for
from ...formulas.intrinsics import Fused
from .. import finalize, matrix, nchw, nhwc
from ..kernel import CpuKernel

FUSIONS: list[tuple[Fused, int]] = [
    ("plain", IDENTITY),
    ("residual", IDENTITY),
    ("residual", PIECEWISE_LINEAR),
]
FUSIONS += [("activation", each.kind) for name, each in activations(0).items() if name]


class Variant(NamedTuple):
    kernel: CpuKernel
    dtype: str
    finalizer: Any = None
    fused: Fused = "plain"
    kind: int = IDENTITY
    grouped: bool = False

    @property
    def name(self) -> str:
        parts = self.kernel.name, self.finalizer and self.finalizer.__name__, self.dtype, self.fused
        return "_".join(filter(None, (*parts, str(self.kind), "grouped" * self.grouped)))


def finalizer_variant(finalizer: Any, dtype: Dtype) -> Variant:
    return Variant(kernel_for(finalizer, finalize), dtype.acc.name, finalizer)


def all_variants(dtypes: Iterable[Dtype]) -> list[Variant]:
    variants = []
    for dtype, layout in product(dtypes, (nchw, nhwc)):
        fusing = layout.gradient_sums, layout.normalize, layout.input_gradient
        variants.append(Variant(layout.moments, dtype.name))
        variants += [Variant(k, dtype.name, None, *f) for k, f in product(fusing, FUSIONS)]
        variants += [Variant(layout.input_gradient, dtype.name, None, *f, True) for f in FUSIONS]
        variants += [finalizer_variant(each, dtype) for each in FINALIZERS]
        variants.append(Variant(matrix.keep_parameters, dtype.acc.name))
        variants += [Variant(matrix.forward, dtype.name, None, *f) for f in FUSIONS]
        variants += [Variant(matrix.backward, dtype.name, None, *f, True) for f in FUSIONS]
    return list(dict.fromkeys(variants))
