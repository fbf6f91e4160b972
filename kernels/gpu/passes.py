"""Batch norm as a list of launches: one where the data fits on the chip, else the four passes."""

from __future__ import annotations

from typing import Any

from ..formulas.structs import Address, Coefficients, Fusion, Partials
from ..passes import Passes, Step, fused_by
from ..pipeline.plan import PlanBuilder
from ..tensor.array import Array
from ..tensor.layout import Layout
from .block.geometry import COLUMN_THREADS, VECTOR_BYTES
from .codegen.variants import CLEAR_MAILBOX, step_variant
from .plan import plan_finish, plan_one_launch, plan_pass
from .policy import Policy, Shape
from .runtime.launch import Launch
from .runtime.launcher import GpuLauncher


class GpuPasses(Passes):
    """For the given tensors, whose alignment decides the kernels."""

    def __init__(
        self,
        plan: PlanBuilder,
        layout: Layout,
        tensors: tuple[Array | None, ...],
        launcher: GpuLauncher,
        policy: Policy,
    ) -> None:
        super().__init__(plan, layout)
        self._aligned = all(tensor.aligned_to(VECTOR_BYTES) for tensor in filter(None, tensors))
        self._launcher, self._policy, self._dtype = launcher, policy, layout.working.dtype
        card = launcher.card
        self._card = card if plan.cooperative else card._replace(cooperative=False)
        self.partials_dtype = self._dtype.real

    def finish(self, step: Step, partials: Partials, job: Any) -> Address:
        grid, block = plan_finish(partials.parts, partials.channels)
        return self._finalize(step, grid, block, partials, partials.channels, job)

    def _each(self, step: Step, count: int, job: Any) -> Address:
        grid = -(-count // COLUMN_THREADS), 1
        return self._finalize(step, grid, (min(count, COLUMN_THREADS), 1), count, count, job)

    def _reduce(self, name: str, record: Any, fusion: Fusion, *inputs: Any) -> Partials:
        records = plan_pass(name, self._shape(fusion), self._card, self._policy).records
        address, channels = self.plan.scratch(self._bytes(record, records)), self.layout.channels
        partials = Partials(address, records // channels, channels)
        self._pass(name, fusion, *inputs, partials)
        return partials

    def _pass(self, name: str, fusion: Fusion, *arguments: Any) -> None:
        sweep = plan_pass(name, self._shape(fusion), self._card, self._policy)
        self._launch(sweep.variant, sweep.grid, sweep.block, (*arguments, sweep.geometry))

    def _persistent(
        self, name: str, tensors: tuple[Address, ...], fusion: Fusion, job: Any
    ) -> bool:
        sweep = plan_one_launch(name, self._shape(fusion), self._card, self._policy)
        if sweep is None:
            return False
        variant, grid, block, geometry, records, shared_bytes = sweep
        record = variant.kernel.reduces
        mailbox = self._cleared_mailbox(self._bytes(record, records)) if records else 0
        arguments = (*tensors, fusion, job, mailbox, geometry)
        self._launch(variant, grid, block, arguments, shared_bytes, records > 0)
        return True

    def _cleared_mailbox(self, nbytes: int) -> Address:
        address, words = self.plan.scratch(nbytes), nbytes // 8
        grid = min(-(-words // (4 * COLUMN_THREADS)), self._card.multiprocessors), 1
        self._launch(CLEAR_MAILBOX, grid, (COLUMN_THREADS, 1), (address, words))
        return address

    def _finalize(
        self,
        step: Step,
        grid: tuple[int, int],
        block: tuple[int, int],
        over: Any,
        count: int,
        job: Any,
    ) -> Address:
        coefficients = self.plan.scratch(self._bytes(Coefficients, count))
        self._launch(step_variant(step, self._dtype), grid, block, (over, coefficients, job))
        return coefficients

    def _launch(self, *fields: Any) -> None:
        self.plan.launch(self._launcher, Launch(*fields))

    def _shape(self, fusion: Fusion) -> Shape:
        sizes = self.layout.outer, self.layout.channels, self.layout.inner
        return Shape(*sizes, self._dtype, self._aligned, fused_by(fusion))

    def _bytes(self, record: Any, count: int) -> int:
        return count * len(record._fields) * self._dtype.real.itemsize
