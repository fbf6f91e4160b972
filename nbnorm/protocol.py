"""What every back end offers."""

from abc import ABC, abstractmethod

from .kernels.dispatch import cpu_passes
from .kernels.errors import BackendError
from .kernels.gpu.codegen.cubins import OLDEST_ARCH, cubin, load_compiler
from .kernels.gpu.codegen.variants import CLEAR_PARTIALS
from .kernels.gpu.runtime.launcher import arch_of
from .kernels.jobs import Backward, Forward
from .kernels.pipeline.plan import PlanBuilder
from .kernels.pipeline.staging import Staging
from .kernels.tensor.array import HOST, import_cupy
from .kernels.tensor.layout import ReductionView

NEEDS = {
    "group": "group norm needs the cuda or the cpu back end",
    "instance": "instance norm in training needs the cudnn, the cuda or the cpu back end",
    "depthwise": "batch norm inside a convolution needs a GPU, and the cuda or the cudnn back end",
}


class Backend(ABC):
    """`forward` and `backward` add a job's steps to a plan.

    They may refuse it with a BackendError, and so may a step while nothing has been written.
    """

    name: str
    on_host = False  # takes host arrays, rather than device arrays
    peer = False  # another's library: it may refuse, miss our tolerance, and vary its bits
    spans_ranks = False  # x is only a part of the batch, and may be empty
    takes_groups = False  # statistics for each sample: group norm, and instance norm in training
    takes_instances = False  # if not those, then at least groups of one channel
    takes_depthwise = False  # batch norm with the depthwise convolution that follows
    reserve: tuple[str, ...] = ()  # the names of the arrays that its forward may leave its backward

    def require(self) -> None:
        """Raise BackendError, with the cure, if this machine cannot run the back end."""
        if self.on_host:
            cpu_passes()
        else:
            require_gpu()
            _require_kernels()

    def versions(self) -> dict[str, str]:
        """Of the libraries that it runs on, by name. Ask only if it is present."""
        return {}

    def takes(self, norm: str) -> bool:
        """Whether it trains "batch", "group" or "instance" norm, or the first with "depthwise"."""
        if norm == "depthwise":
            return self.takes_depthwise
        return norm == "batch" or self.takes_groups or (norm == "instance" and self.takes_instances)

    def accept(self, device: int) -> None:
        """Raise BackendError unless the back end is present and takes arrays on `device`."""
        if self.on_host and device != HOST:
            raise BackendError("it takes host arrays, and x is on a GPU; copy it to the host first")
        if device == HOST and not self.on_host:
            raise BackendError("it takes GPU arrays, and x is on the host; use cupy.asarray(x)")

    def staging(self, plan: PlanBuilder, view: ReductionView) -> Staging:
        """What copies the arguments that it does not take as they lie."""
        return Staging(plan, view)

    @abstractmethod
    def forward(self, plan: PlanBuilder, job: Forward) -> None: ...

    @abstractmethod
    def backward(self, plan: PlanBuilder, job: Backward) -> None: ...


def require_gpu() -> None:
    runtime = import_cupy().cuda.runtime
    try:
        runtime.getDeviceCount()
    except RuntimeError as error:
        raise BackendError(
            f"CuPy finds no GPU ({error}); it needs an NVIDIA card, and a driver that is new "
            "enough for the extra installed ([cu12] or [cu13])"
        ) from error


def current_arch() -> int:
    """Of the current GPU. Raises BackendError if it is too old for our kernels."""
    arch = arch_of(import_cupy().cuda.runtime.getDevice())
    if arch < OLDEST_ARCH:
        raise BackendError(f"the GPU is too old: it is sm_{arch}, and sm_{OLDEST_ARCH} is needed")
    return arch


def _require_kernels() -> None:
    """Only a compilation shows that the compiler's parts fit each other and the card."""
    arch = current_arch()
    load_compiler()
    cubin(CLEAR_PARTIALS, arch)
