"""`passes.Passes` on the CPU."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ..dtypes import FLOAT64
from ..forms import Layout
from ..passes import Passes, Step, fused_by
from ..places import Place
from ..records import Coefficients, Fusion, Partials
from ..steps import kernel_for
from .compiler import compiled
from .geometry import STRIP, Parts
from .pool import run_shared, thread_count

SHORTEST_PLANE = 32  # shorter loops spend more on their ends than in their vectors
SHORTEST_ROW = 256
LEAST_PART = 1 << 15  # elements: some ten microseconds of work, several times a hand-off
LEAST_CHANNELS = 1 << 13  # for a per-channel step to be worth waking a thread
LEAST_MERGES = 1 << 9  # of partials, for a thread that the reducing pass has left awake
ENOUGH_PARTS, MOST_PARTS = 16, 64


@lru_cache(maxsize=4096)
def plan(layout: Layout) -> tuple[str, int, int, Parts]:
    """The family, the number of parts, the blocks in each, and their geometry.

    They follow from the shape alone, so that the number of threads does not change the bits.
    """
    channels, inner, size = layout.channels, layout.inner, layout.working.size
    sample, interleaved = channels * inner, inner < SHORTEST_PLANE
    width = sample * -(-SHORTEST_ROW // sample) if interleaved else 1
    # Each part leaves a record for each channel, so it should hold many values of each.
    parts = _wanted_items(min(size // LEAST_PART, layout.count // 16))
    block_width = width
    if interleaved and inner > 1 and sample >= 2 * STRIP:
        # Each column costs a set-up in each part, so long rows are cut before the batch is.
        items = _wanted_items(size // LEAST_PART)
        blocks = min(items, _power_of_two_in(sample // STRIP))
        parts, block_width = min(parts, items // blocks), inner * -(-channels // blocks)
    part_size = width * -(-size // (parts * width))
    geometry = Parts(channels, inner, size, part_size, width, block_width)
    family = "interleaved" if interleaved else "planar"
    return family, -(-size // part_size), -(-width // block_width), geometry


def _wanted_items(affordable: int) -> int:
    """A power of two, as most numbers of cores and most batch sizes are."""
    cheap = affordable // 8
    return _power_of_two_in(max(min(affordable, ENOUGH_PARTS), min(cheap, MOST_PARTS), 1))


def _power_of_two_in(number: int) -> int:
    return 1 << (number.bit_length() - 1)


class CpuPasses(Passes):
    partials_dtype = FLOAT64

    def __init__(self, place: Place, layout: Layout) -> None:
        self._place, self._dtype = place, layout.working.dtype
        self._family, self._parts, self._blocks, self._geometry = plan(layout)
        self._threads = min(thread_count(), MOST_PARTS)
        self._calls: list[tuple[Any, ...]] = []

    def finish(self, step: Step, partials: Partials, job: Any) -> int:
        grain = LEAST_MERGES // partials.parts if partials.parts > 1 else LEAST_CHANNELS
        return self._step(step, partials.channels, grain, (partials,), job)

    def each_channel(self, step: Step, count: int, job: Any) -> int:
        return self._step(step, count, LEAST_CHANNELS, (), job)

    def run(self) -> None:
        for call in self._calls:
            run_shared(*call)

    def _reduce(self, kernel: str, record: Any, fusion: Fusion, *inputs: Any) -> Partials:
        channels = self._geometry.channels
        address = self._place.scratch(self._parts * channels * len(record._fields) * 8)
        partials = Partials(address, self._parts, channels)
        self._sweep(kernel, fusion, *inputs, partials)
        return partials

    def _sweep(self, kernel: str, fusion: Fusion, *arguments: Any) -> None:
        function = compiled(
            f"{self._family}.{kernel}", self._dtype, "", fused_by(fusion), fusion.kind
        )
        items = self._parts * self._blocks
        self._calls.append((function, items, 1, self._threads, *arguments, self._geometry))

    def _step(self, step: Step, count: int, grain: int, inputs: tuple[Any, ...], job: Any) -> int:
        real = self._dtype.real
        coefficients = self._place.scratch(count * len(Coefficients._fields) * real.itemsize)
        function = compiled(kernel_for(step), real, step.__name__)
        self._calls.append((function, count, grain, self._threads, *inputs, coefficients, job))
        return coefficients
