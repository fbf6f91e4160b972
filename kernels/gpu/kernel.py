"""`@kernel`, with which a GPU kernel declares its properties, and the variants that it compiles to.

A variant is everything that changes a kernel's machine code. All else is a run-time value.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from ..dtypes import FLOATS, Dtype
from ..formulas.intrinsics import Fused, acc_constants, fusion_constants
from ..jit.kernel import Kernel
from .block.geometry import COLUMN_THREADS, VECTOR_BYTES

# vector: whole 16-byte vectors; ragged: the same, masked where planes or the tensor end in one;
# scalar: element by element, for tensors that do not start on a 16-byte boundary.
Access = Literal["vector", "ragged", "scalar"]


@dataclass(eq=False, repr=False)
class GpuKernel(Kernel):
    """On an H100, many vectors for each thread beat many threads in every kernel."""

    vectors: int = 8  # in flight, for each thread and input tensor
    registers: int = 128  # for each thread, at most: it sets how many blocks an SM holds
    fused_registers: int = 0  # if a fused variant needs more
    access: tuple[Access, ...] = get_args(Access)
    # The accesses that have a variant with nothing fused. For others, that is barely faster.
    unfused_access: tuple[Access, ...] = ("vector",)
    fuses: bool = True
    loads_residual: bool = False  # as a second tile
    reduces: Any = None  # to Moments or Sums
    dynamic_smem: bool = False

    def variant(self, dtype: Dtype, access: Access, fused: Fused) -> Variant:
        if not self.fuses:
            fused = "plain"
        elif fused == "plain" and (dtype.itemsize == 8 or access not in self.unfused_access):
            fused = "activation"
        vectors, registers = self.vectors, self.registers
        if fused != "plain":
            registers = self.fused_registers or registers
        if fused == "residual" and self.loads_residual:
            vectors = max(vectors // 2, 4)
        if dtype.itemsize == 8:  # totals and coefficients take twice the registers
            vectors, registers = max(vectors // 2, 4), 128
        return Variant(self, dtype.name, access, vectors, registers, fused)

    def per_channel_variant(self, real: Dtype, finalizer: Any = None) -> Variant:
        """For a kernel that touches no tensor."""
        return Variant(self, real.name, "scalar", self.vectors, self.registers, "plain", finalizer)


def kernel(**properties: Any) -> Callable[[Any], GpuKernel]:
    return lambda source: GpuKernel(source, **properties)


class Variant(NamedTuple):
    kernel: GpuKernel
    dtype: str
    access: Access
    vectors: int
    registers: int
    fused: Fused
    finalizer: Any = None  # what a finalizing kernel runs

    @property
    def name(self) -> str:
        parts = (
            self.kernel.name,
            self.finalizer and self.finalizer.__name__,
            self.dtype,
            self.access,
        )
        return "_".join(filter(None, (*parts, self.fused)))

    @property
    def width(self) -> int:
        return 1 if self.access == "scalar" else VECTOR_BYTES // FLOATS[self.dtype].itemsize

    def constants(self) -> dict[str, Any]:
        dtype = FLOATS[self.dtype]
        return {
            **acc_constants(dtype.acc),
            **fusion_constants(self.fused),
            "finalizer": self.finalizer,
            "CODE": dtype.code,
            "ITEMSIZE": dtype.itemsize,
            "VEC_SIZE": self.width,
            "VEC_BYTES": self.width * dtype.itemsize,
            "SMEM_RECORDS": COLUMN_THREADS * self.width,
            "VECS_PER_THREAD": self.vectors,
            "POLLS": 32 // dtype.acc.itemsize,
            "RAGGED": self.access == "ragged",
        }
