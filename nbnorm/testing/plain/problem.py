"""One launch of a plain kernel, as a short recipe. Its repr is enough to make it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ..problem import recipe
from .formulas import SIGNATURES, TENSORS, Signature

DTYPES = ("float32", "float64")
Extent = int | tuple[int, ...]


@dataclass(frozen=True, repr=False)
class KernelProblem:
    """Each default is the plainest choice, which shrinking tends to."""

    kernel: str  # such as "fast_mean_kernel"
    shape: tuple[int, int, int]  # batch, filters, spatial
    blocks: Extent
    threads: Extent
    shared_bytes: int = 0  # of dynamic shared memory
    dtype: str = "float32"
    scale: float = 1.0  # about each filter's spread
    offset: float = 0.0  # about each filter's distance from zero, in spreads
    weight_scale: float = 1.0  # about the size of the scales, the biases and the deltas
    zeros: bool = False  # half the deltas, every other scale, and every third filter's spread
    eps: float = 1e-5
    ddof: int = 0
    seed: int = 0

    def __repr__(self) -> str:
        return recipe("KernelProblem", self)

    @property
    def function(self) -> str:
        """The tuned function's name."""
        return self.kernel.removesuffix("_kernel")

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.function]

    @property
    def count(self) -> int:
        """m, the values for each filter."""
        return self.shape[0] * self.shape[2]

    @property
    def is_valid(self) -> bool:
        return self.count > self.ddof and max(extents(self.blocks)[1:]) < 2**16

    @property
    def launch_size(self) -> tuple[int, int]:
        """The numbers of blocks, and of threads in each."""
        return prod(extents(self.blocks)), prod(extents(self.threads))

    def arguments(self) -> dict[str, Any]:
        """The kernel's, by name and in order. An output that it must set is full of NaN."""
        random = np.random.default_rng([self.seed, *self.shape])
        filters = self.shape[1]

        def each() -> Any:
            return random.standard_normal((filters, 1))

        spread = self.scale * random.uniform(0.5, 2, (filters, 1))
        centre = spread * (each() + self.offset * random.choice([-1, 1], (filters, 1)))
        x_norm, noise = (random.standard_normal(self.shape) for _ in range(2))
        delta, scales = self.weight_scale * (noise + each()), self.weight_scale * each()
        if self.zeros:
            delta[random.random(self.shape) < 0.5] = scales[::2] = spread[::3] = 0
        # The terms of `normalize_delta` are of one size, so that each of them shows.
        deviation, whole = np.sqrt(spread**2 + self.eps), self.weight_scale * self.count
        values = {
            "x": centre + spread * x_norm,
            "x_norm": x_norm,
            "delta": delta,
            "mean": centre + spread * each() / 4,
            "variance": spread**2,
            "scales": scales,
            **{name: self.weight_scale * each() for name in _ADDENDS},
            "mean_delta": whole * each() / deviation,
            "variance_delta": whole * each() / deviation**2,
        }
        if not self.signature.updates:
            values[self.signature.written] = np.full(filters, np.nan)
        arrays = {
            name: values[name].astype(self.dtype).reshape(self.shape if name in TENSORS else -1)
            for name in self.signature.arrays
        }
        scalars = {"eps": float(self.eps), "ddof": self.ddof}
        return {name: (arrays | scalars)[name] for name in self.signature.parameters}


_ADDENDS = "biases", "bias_updates", "scale_updates"


def require_dtypes(dtypes: Sequence[str]) -> None:
    if isinstance(dtypes, str) or not dtypes or not {*dtypes} <= {*DTYPES}:
        raise ValueError(f"the plain kernels take float32 and float64, got {dtypes!r}")


def flattened(shape: Sequence[int]) -> tuple[int, int, int]:
    """Batch, filters and spatial: the axes after the second count as one."""
    return shape[0], shape[1], prod(shape[2:])


def extents(extent: Extent) -> tuple[int, ...]:
    """Along x, y and z."""
    return (*(extent if isinstance(extent, tuple) else (extent,)), 1, 1)[:3]
