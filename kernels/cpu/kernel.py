"""`@kernel` for the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..jit.kernel import Kernel


@dataclass(eq=False, repr=False)
class CpuKernel(Kernel):
    by_column: bool = False  # its inner loops cross channels, so each column has its coefficients


def kernel(**properties: Any) -> Callable[[Any], CpuKernel]:
    return lambda source: CpuKernel(source, **properties)
