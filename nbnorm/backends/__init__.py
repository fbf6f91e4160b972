"""The back ends, and the choice among them."""

import logging
from collections.abc import Sequence
from typing import Any

from ..cudnn.batch_norm.backend import CudnnBackend
from ..kernels.errors import BackendError
from ..kernels.pipeline import runner
from ..kernels.pipeline.request import Planner
from ..kernels.pipeline.runner import Executable
from ..kernels.tensor.array import HOST, Array
from ..protocol import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend
from .plain import PlainBackend

__all__ = ["BY_NAME", "Backend", "Choice", "CudaBackend", "PlainBackend", "run"]

Choice = str | Backend | Sequence[str | Backend]
_MANY = tuple, list
_LOG = logging.getLogger("nbnorm")

BY_NAME: dict[str, Backend] = {
    backend.name: backend
    for backend in (CudaBackend(), CudnnBackend(), CpuBackend(), PlainBackend())
}


def run(
    choice: Choice, planner: Planner, arrays: dict[str, Array], options: tuple[Any, ...]
) -> tuple[Backend, dict[str, Array], Executable]:
    """Run the call on the first back end that takes it. The planner gets that as an option."""
    x = arrays["x"]
    listed = [_one(each, x) for each in choice] if isinstance(choice, _MANY) else [_one(choice, x)]
    if not listed:
        raise ValueError("backend must name at least one back end, got an empty sequence")
    refusals: list[str] = []
    for backend in listed:
        try:
            results, executable = runner.run(planner, arrays, (backend,) + options)  # noqa: RUF005
            for refusal in refusals:
                _LOG.info("the %s back end ran, since %s", backend.name, refusal)
            return backend, results, executable
        except BackendError as error:
            refusals.append(f"the {backend.name} back end cannot run this: {error}")
    raise BackendError("\n".join(refusals))


def _one(entry: object, x: Array) -> Backend:
    if isinstance(entry, str):
        name = entry if entry != "auto" else "cpu" if x.device == HOST else "cuda"
        if name in BY_NAME:
            return BY_NAME[name]
    elif isinstance(entry, Backend):
        return entry
    kind = ValueError if isinstance(entry, str) else TypeError
    names = ", ".join(map(repr, ("auto", *BY_NAME)))
    raise kind(
        f"backend must be {names}, an nbnorm.cudnn.Backend or a tuple of them, got {entry!r}"
    )
