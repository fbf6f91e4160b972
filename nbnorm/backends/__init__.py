"""The back ends, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence

from ..kernels.arrays import HOST, Array
from ..kernels.errors import BackendError
from ..kernels.problem import Backward, Forward, Outline
from .cpu import CpuBackend
from .cuda import CudaBackend
from .cudnn import CudnnBackend
from .protocol import Backend

__all__ = ["BY_NAME", "Backend", "Choice", "candidates", "run"]

Choice = str | Backend | Sequence[str | Backend]

BY_NAME: dict[str, Backend] = {
    backend.name: backend for backend in (CudaBackend(), CudnnBackend(), CpuBackend())
}


def candidates(choice: Choice, x: Array, outline: Outline) -> list[Backend]:
    """The back ends of `choice` that take x's device and the job's size, in order; at least one."""
    listed = choice if isinstance(choice, tuple | list) else (choice,)
    if not listed:
        raise ValueError("backend must name at least one back end, got an empty sequence")
    backends, refusals = [], []
    for backend in [_one(entry, x) for entry in listed]:
        try:
            backend.accept(x.device)
            backend.admit(outline)
            backends.append(backend)
        except BackendError as error:
            refusals.append((backend, _untied(error)))
    if not backends:
        raise _refused(refusals)
    return backends


def run(backends: list[Backend], job: Forward | Backward) -> str:
    """Give the job to the first that takes it, and return that one's name."""
    refusals = []
    for backend in backends:
        try:
            if isinstance(job, Forward):
                backend.forward(job)
            else:
                backend.backward(job)
        except BackendError as error:
            refusals.append((backend, _untied(error)))
        else:
            return backend.name
    raise _refused(refusals)


def _one(entry: object, x: Array) -> Backend:
    if isinstance(entry, Backend):
        return entry
    if entry == "auto":
        return BY_NAME["cpu" if x.device == HOST else "cuda"]
    if isinstance(entry, str) and entry in BY_NAME:
        return BY_NAME[entry]
    kind = ValueError if isinstance(entry, str) else TypeError
    names = ", ".join(map(repr, ("auto", *BY_NAME)))
    raise kind(
        f"backend must be {names}, an nbnorm.cudnn.Backend or a tuple of them, got {entry!r}"
    )


def _untied(error: BackendError) -> BackendError:
    """Its traceback would tie the frame that keeps it, and so the tensors, into a cycle."""
    return error.with_traceback(None)


def _refused(refusals: list[tuple[Backend, BackendError]]) -> BackendError:
    reasons = (f"the {backend.name} back end cannot run this: {why}" for backend, why in refusals)
    return BackendError("\n".join(reasons))
