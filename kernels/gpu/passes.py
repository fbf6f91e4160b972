"""Batch norm as a list of launches: one where the data fits on the chip, else the four passes."""

from __future__ import annotations

from typing import Any

from ..arrays import Array
from ..forms import Layout
from ..passes import Step, gradients_of, queue_backward, queue_count, queue_forward, training_of
from ..places import Place
from ..problem import Backward, Forward
from ..records import Coefficients, Moments, Partials, Sums
from .geometry import COLUMN_THREADS, VECTOR_BYTES
from .launch import Launch, Launcher
from .plan import Policy, Shape, plan_finish, plan_on_chip, plan_pass
from .variants import step_variant


def forward(job: Forward, launcher: Launcher, policy: Policy) -> None:
    passes = GpuPasses(job.place, job.layout, (job.x, job.y), launcher, policy)
    tensors = job.x.address, job.y.address
    if not (job.training and passes.on_chip("forward", Moments, tensors, training_of(job))):
        queue_forward(passes, job)
    queue_count(passes, job)
    passes.run()


def backward(job: Backward, launcher: Launcher, policy: Policy) -> None:
    passes = GpuPasses(job.place, job.layout, (job.x, job.dy, job.dx), launcher, policy)
    tensors = job.x.address, job.dy.address, job.dx.address
    if not (job.training and passes.on_chip("backward", Sums, tensors, gradients_of(job))):
        queue_backward(passes, job)
    passes.run()


class GpuPasses:
    """`passes.Passes`, for the given tensors."""

    def __init__(
        self,
        place: Place,
        layout: Layout,
        tensors: tuple[Array, ...],
        launcher: Launcher,
        policy: Policy,
    ) -> None:
        aligned = not any(tensor.address % VECTOR_BYTES for tensor in tensors)
        self._shape = Shape(
            layout.outer, layout.channels, layout.inner, layout.working.dtype, aligned
        )
        self._place, self._launcher, self._card, self._policy = (
            place,
            launcher,
            launcher.card,
            policy,
        )
        self._launches: list[Launch] = []

    def on_chip(self, kernel: str, record: Any, tensors: tuple[int, ...], job: Any) -> bool:
        """Queue the one-launch kernel, if the shape has one."""
        sweep = plan_on_chip(kernel, self._shape, self._card, self._policy)
        if sweep is None:
            return False
        address, mailbox = 0, None
        if sweep.parts > 1:
            nbytes = self._bytes(record, sweep.parts * self._shape.channels)
            address = self._place.scratch(nbytes)
            mailbox = address, nbytes
        arguments = (*tensors, address, job, sweep.geometry)
        self._launches.append(Launch(sweep.variant, sweep.grid, sweep.block, arguments, mailbox))
        return True

    def moments(self, x: int) -> Partials:
        return self._reduce("moments", Moments, x)

    def gradient_sums(self, x: int, dy: int, means: int) -> Partials:
        return self._reduce("gradient_sums", Sums, x, dy, means)

    def normalize(self, x: int, y: int, coefficients: int) -> None:
        self._sweep("normalize", x, y, coefficients)

    def input_gradient(self, x: int, dy: int, dx: int, coefficients: int) -> None:
        self._sweep("input_gradient", x, dy, dx, coefficients)

    def finish(self, step: Step, partials: Partials, job: Any) -> int:
        grid, block = plan_finish(partials.parts, partials.channels)
        return self._step(step, grid, block, partials, partials.channels, job)

    def each_channel(self, step: Step, count: int, job: Any) -> int:
        grid = -(-count // COLUMN_THREADS), 1
        return self._step(step, grid, (min(count, COLUMN_THREADS), 1), count, count, job)

    def run(self) -> None:
        self._launcher.run(self._launches, self._place)

    def _reduce(self, kernel: str, record: Any, *inputs: int) -> Partials:
        parts = plan_pass(kernel, self._shape, self._card, self._policy).parts
        channels = self._shape.channels
        address = self._place.scratch(self._bytes(record, parts * channels))
        partials = Partials(address, parts, channels)
        self._sweep(kernel, *inputs, partials)
        return partials

    def _sweep(self, kernel: str, *arguments: Any) -> None:
        variant, grid, block, geometry, _ = plan_pass(kernel, self._shape, self._card, self._policy)
        self._launches.append(Launch(variant, grid, block, (*arguments, geometry)))

    def _step(
        self,
        step: Step,
        grid: tuple[int, int],
        block: tuple[int, int],
        over: Any,
        count: int,
        job: Any,
    ) -> int:
        coefficients = self._place.scratch(self._bytes(Coefficients, count))
        variant = step_variant(step, self._shape.dtype)
        self._launches.append(Launch(variant, grid, block, (over, coefficients, job)))
        return coefficients

    def _bytes(self, record: Any, count: int) -> int:
        return count * len(record._fields) * self._shape.dtype.real.itemsize
