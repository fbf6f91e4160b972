"""A variant is everything that changes a kernel's machine code. All else is a run-time value."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

from ..dtypes import FLOATS, Dtype
from ..steps import STEPS, kernel_for
from ..target import real_constants
from .geometry import COLUMN_THREADS, VECTOR_BYTES

# vector: whole 16-byte vectors; ragged: the same, masked at the ends of planes;
# scalar: element by element, for tensors that do not start on a 16-byte boundary.
Access = Literal["vector", "ragged", "scalar"]


class Budget(NamedTuple):
    depth: int  # vectors in flight, for each thread and input tensor
    registers: int  # for each thread, at most: it sets how many blocks an SM holds


BUDGETS = {
    "on_chip.forward": Budget(16, 128),
    "on_chip.backward": Budget(8, 128),
    "planar.moments": Budget(4, 64),
    "planar.gradient_sums": Budget(4, 80),
    "planar.normalize": Budget(4, 64),
    "planar.input_gradient": Budget(4, 80),
    "interleaved.moments": Budget(8, 128),
    "interleaved.gradient_sums": Budget(4, 80),
    "interleaved.normalize": Budget(8, 128),
    "interleaved.input_gradient": Budget(4, 128),
}
PER_CHANNEL_BUDGET = Budget(4, 128)
ACCESSES: dict[str, tuple[Access, ...]] = {
    "on_chip": ("vector", "ragged"),
    "planar": ("vector", "ragged", "scalar"),
    "interleaved": ("vector", "scalar"),
}


class Variant(NamedTuple):
    kernel: str  # module.function
    dtype: str
    access: Access
    budget: Budget
    step: str = ""  # what a per-channel kernel runs

    @property
    def name(self) -> str:
        parts = (self.kernel, self.step, self.dtype, self.access, *map(str, self.budget))
        return "_".join(filter(None, parts)).replace(".", "_")

    @property
    def width(self) -> int:
        return vector_width(FLOATS[self.dtype], self.access)

    def source(self) -> Any:
        module, function = self.kernel.split(".")
        return getattr(import_module(f"{__package__}.{module}"), function)

    def constants(self) -> dict[str, Any]:
        dtype = FLOATS[self.dtype]
        return {
            **real_constants(dtype.real),
            "step": STEPS.get(self.step),
            "CODE": dtype.code,
            "ITEMSIZE": dtype.itemsize,
            "WIDTH": self.width,
            "VECTOR_SIZE": self.width * dtype.itemsize,
            "BLOCK_LANES": COLUMN_THREADS * self.width,
            "DEPTH": self.budget.depth,
            "RAGGED": self.access == "ragged",
        }


def vector_width(dtype: Dtype, access: Access) -> int:
    return 1 if access == "scalar" else VECTOR_BYTES // dtype.itemsize


def budget_of(kernel: str, dtype: Dtype) -> Budget:
    """float64's totals and coefficients take twice the registers."""
    budget = BUDGETS[kernel]
    return Budget(min(budget.depth, 8), 128) if dtype.itemsize == 8 else budget


@cache
def step_variant(step: Any, dtype: Dtype) -> Variant:
    return Variant(kernel_for(step), dtype.real.name, "scalar", PER_CHANNEL_BUDGET, step.__name__)


def all_variants(dtypes: Iterable[Dtype] = FLOATS.values()) -> list[Variant]:
    """Every kernel that tensors of these types can need."""
    variants = []
    for dtype in dtypes:
        for kernel in BUDGETS:
            accesses, budget = ACCESSES[kernel.split(".")[0]], budget_of(kernel, dtype)
            variants += [Variant(kernel, dtype.name, access, budget) for access in accesses]
        variants += [step_variant(step, dtype) for step in STEPS.values()]
    return list(dict.fromkeys(variants))
