"""`passes.Passes` on the CPU."""

from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from ..dtypes import FLOAT64
from ..formulas.structs import Address, Coefficients, Fusion, Partials
from ..passes import Finalizer, Passes, Tensors, Terms, fused_by
from ..pipeline.plan import PlanBuilder, Start, bind
from ..tensor.layout import ReductionView
from . import matrix, nchw, nhwc
from .codegen.compiler import compiled
from .codegen.variants import Variant, finalizer_variant
from .geometry import STRIP, Parts
from .threads.pool import run_shared, thread_count

SHORTEST_PLANE = 32  # shorter loops spend more on their ends than in their vectors
SHORTEST_ROW = 256
LEAST_PART = 1 << 15  # elements: some ten microseconds of work, several times a hand-off
LEAST_CHANNELS = 1 << 13  # for a finalizer to be worth waking a thread
LEAST_MERGES = 1 << 9  # of partials, for a thread that the reducing pass has left awake
ENOUGH_PARTS, MOST_PARTS = 16, 64


@lru_cache(maxsize=4096)
def plan(view: ReductionView) -> tuple[ModuleType, int, int, Parts]:
    """The kernels' module, the parts in a sample, the blocks in each, and their geometry.

    They follow from the shape alone, so that the number of threads does not change the bits.
    """
    channels, inner, size = view.channels, view.inner, view.working.size // view.samples
    row, by_column = channels * inner, inner < SHORTEST_PLANE
    width = min(row * -(-SHORTEST_ROW // row), size) if by_column else 1
    # Each part leaves a record for each channel, so it should hold many values of each.
    parts = _wanted_items(min(size // LEAST_PART, view.outer * inner // 16), view.samples)
    block_width = width
    if by_column and inner > 1 and row >= 2 * STRIP:
        # Each column costs a set-up in each part, so long rows are cut before the batch is.
        items = _wanted_items(size // LEAST_PART, view.samples)
        blocks = min(items, _power_of_two_in(row // STRIP))
        parts, block_width = min(parts, items // blocks), inner * -(-channels // blocks)
    part_size = width * -(-size // (parts * width))
    geometry = Parts(channels, inner, size, part_size, width, block_width)
    family = nhwc if by_column else nchw
    return family, -(-size // part_size), -(-width // block_width), geometry


def plan_matrix(view: ReductionView) -> matrix.Matrix | None:
    """If this is a group norm with one value in each channel of a sample."""
    if not view.groups or view.outer * view.inner > 1:
        return None
    parts = _wanted_items(view.working.size // LEAST_PART, 1)
    return matrix.Matrix(view.samples, view.channels, view.group_size, -(-view.samples // parts))


def _wanted_items(affordable: int, samples: int) -> int:
    """In a sample. A power of two, as most numbers of cores and most batch sizes are."""
    enough, cheap = min(affordable, ENOUGH_PARTS), affordable // 8
    return _power_of_two_in(max(min(max(enough, cheap), MOST_PARTS // samples), 1))


def _power_of_two_in(number: int) -> int:
    return 1 << (number.bit_length() - 1)


class Launch(NamedTuple):
    """The kernel is called on ranges of `grain` items that together cover all `items`."""

    variant: Variant
    items: int
    grain: int
    arguments: tuple[Any, ...]


class CpuPasses(Passes):
    """It is also the launcher of what it plans."""

    partials_dtype = FLOAT64

    def __init__(self, builder: PlanBuilder, view: ReductionView) -> None:
        super().__init__(builder, view)
        self._dtype = view.working.dtype
        self._family, self._parts, self._blocks, self._geometry = plan(view)
        self._matrix = plan_matrix(view)

    def load(self, launch: Launch) -> Start:
        kernel, (_, items, grain, arguments) = compiled(launch.variant), launch

        def start(stream: int, addresses: list[int]) -> None:
            threads = min(thread_count(), MOST_PARTS)
            run_shared(kernel, items, grain, threads, *bind(arguments, addresses))

        return start

    def finalize(self, finalizer: Finalizer, partials: Partials, params: Any) -> Address:
        records = partials.parts * partials.run
        grain = max(LEAST_MERGES // records, 1) if records > 1 else LEAST_CHANNELS
        return self._launch_finalizer(finalizer, partials.channels, grain, (partials,), params)

    def _each(self, finalizer: Finalizer, count: int, params: Any) -> Address:
        return self._launch_finalizer(finalizer, count, LEAST_CHANNELS, (), params)

    def _reduce(
        self, name: str, record: Any, tensors: Tensors, fusion: Fusion, *inputs: Any
    ) -> Partials:
        partials = self.partials(record, self._parts, self.view.instances)
        self._pass(name, tensors, fusion, *inputs, partials)
        return partials

    def _pass(self, name: str, tensors: Tensors, fusion: Fusion, *arguments: Any) -> None:
        kernel = getattr(self._family, name)
        grouped = bool(self.view.groups) and name == "input_gradient"
        variant = Variant(kernel, self._dtype.name, None, fused_by(fusion), fusion.kind, grouped)
        items = self.view.samples * self._parts * self._blocks
        grain = max(LEAST_PART // self._geometry.size, 1)  # small samples go several at a time
        arguments = *tensors, *arguments, self._geometry
        self.plan.launch(self, Launch(variant, items, grain, arguments))

    def _persistent(self, name: str, tensors: Tensors, fusion: Fusion, params: Any) -> bool:
        if self._matrix is None:
            return False
        if name == "forward":
            keeping = Variant(matrix.keep_parameters, self._dtype.acc.name)
            self.plan.launch(self, Launch(keeping, self.view.channels, LEAST_CHANNELS, (params,)))
        kernel, fused = getattr(matrix, name), fused_by(fusion)
        variant = Variant(kernel, self._dtype.name, None, fused, fusion.kind, name == "backward")
        arguments = *tensors, fusion, params, self._matrix
        self.plan.launch(self, Launch(variant, self._terms(fusion).parts, 1, arguments))
        return True

    def _terms(self, fusion: Fusion) -> Terms:
        return Terms(-(-self.view.samples // (self._matrix.rows if self._matrix else 1)))

    def _launch_finalizer(
        self, finalizer: Finalizer, count: int, grain: int, inputs: tuple[Any, ...], params: Any
    ) -> Address:
        coefficients = self.plan.scratch(
            count * len(Coefficients._fields) * self._dtype.acc.itemsize
        )
        variant = finalizer_variant(finalizer, self._dtype)
        self.plan.launch(self, Launch(variant, count, grain, (*inputs, coefficients, params)))
        return coefficients
