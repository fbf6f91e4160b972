"""A variant is everything that changes a kernel's machine code. All else is a run-time value."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

from ..dtypes import FLOATS, Dtype
from ..steps import STEPS, kernel_for
from ..target import Fused, fusion_constants, real_constants
from .geometry import COLUMN_THREADS, VECTOR_BYTES

# vector: whole 16-byte vectors; ragged: the same, masked where planes or the tensor end in one;
# scalar: element by element, for tensors that do not start on a 16-byte boundary.
Access = Literal["vector", "ragged", "scalar"]


class Budget(NamedTuple):
    depth: int  # vectors in flight, for each thread and input tensor
    registers: int  # for each thread, at most: it sets how many blocks an SM holds


BUDGETS = {  # plain, and fused. On an H100, deep tiles beat many threads in every kernel.
    "on_chip.forward": (Budget(16, 128), Budget(16, 128)),
    "on_chip.backward": (Budget(8, 128), Budget(8, 128)),
    "slabs.forward": (Budget(8, 128), Budget(8, 128)),
    "slabs.backward": (Budget(4, 128), Budget(4, 128)),
    "planar.moments": (Budget(8, 80), Budget(8, 80)),
    "planar.gradient_sums": (Budget(4, 80), Budget(4, 80)),
    "planar.normalize": (Budget(4, 64), Budget(4, 80)),
    "planar.input_gradient": (Budget(4, 80), Budget(4, 128)),
    "interleaved.moments": (Budget(8, 128), Budget(8, 128)),
    "interleaved.gradient_sums": (Budget(4, 128), Budget(4, 128)),
    "interleaved.normalize": (Budget(8, 128), Budget(8, 128)),
    "interleaved.input_gradient": (Budget(4, 128), Budget(4, 128)),
}
PER_CHANNEL_BUDGET = Budget(8, 128)
ACCESSES: dict[str, tuple[Access, ...]] = {
    "on_chip": ("vector", "ragged"),
    "slabs": ("vector",),
    "planar": get_args(Access),
    "interleaved": get_args(Access),
}


class Variant(NamedTuple):
    kernel: str  # module.function
    dtype: str
    access: Access
    budget: Budget
    fused: Fused = "plain"
    step: str = ""  # what a per-channel kernel runs

    @property
    def name(self) -> str:
        parts = (
            self.kernel,
            self.step,
            self.dtype,
            self.access,
            self.fused,
            *map(str, self.budget),
        )
        return "_".join(filter(None, parts)).replace(".", "_")

    @property
    def width(self) -> int:
        return 1 if self.access == "scalar" else VECTOR_BYTES // FLOATS[self.dtype].itemsize

    def source(self) -> Any:
        module, function = self.kernel.split(".")
        return getattr(import_module(f"{__package__}.{module}"), function)

    def constants(self) -> dict[str, Any]:
        dtype = FLOATS[self.dtype]
        return {
            **real_constants(dtype.real),
            **fusion_constants(self.fused),
            "step": STEPS.get(self.step),
            "CODE": dtype.code,
            "ITEMSIZE": dtype.itemsize,
            "WIDTH": self.width,
            "VECTOR_SIZE": self.width * dtype.itemsize,
            "BLOCK_LANES": COLUMN_THREADS * self.width,
            "DEPTH": self.budget.depth,
            "POLLS": 32 // dtype.real.itemsize,
            "RAGGED": self.access == "ragged",
        }


CLEAR_MAILBOX = Variant("mailbox.clear", "float32", "scalar", PER_CHANNEL_BUDGET)


def sweep_variant(kernel: str, dtype: Dtype, access: Access, fused: Fused) -> Variant:
    """The variant that serves a pass over the tensor."""
    common = dtype.itemsize < 8 and (access == "vector" or kernel.startswith("on_chip"))
    if kernel.endswith("moments"):
        fused = "plain"
    elif fused == "plain" and not common:  # a kernel of its own would be barely faster
        fused = "activation"
    depth, registers = BUDGETS[kernel][fused != "plain"]
    if fused == "residual" and kernel.endswith(("forward", "normalize")):  # it is a second tile
        depth = max(depth // 2, 4)
    if dtype.itemsize == 8:  # totals and coefficients take twice the registers
        depth, registers = max(depth // 2, 4), 128
    return Variant(kernel, dtype.name, access, Budget(depth, registers), fused)


@cache
def step_variant(step: Any, dtype: Dtype) -> Variant:
    real = dtype.real.name
    return Variant(kernel_for(step), real, "scalar", PER_CHANNEL_BUDGET, step=step.__name__)


def all_variants(dtypes: Iterable[Dtype] = FLOATS.values()) -> list[Variant]:
    """Every kernel that tensors of these types can need."""
    variants = [CLEAR_MAILBOX]
    for dtype in dtypes:
        for kernel, fused in product(BUDGETS, get_args(Fused)):
            accesses = ACCESSES[kernel.split(".")[0]]
            variants += [sweep_variant(kernel, dtype, access, fused) for access in accesses]
        variants += [step_variant(step, dtype) for step in STEPS.values()]
    return list(dict.fromkeys(variants))
