"""The back ends that `nbnorm fuzz` sets against each other, and what each one promises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...backends import BY_NAME, Backend
from ...backends.cuda import CudaBackend
from ...backends.darknet import DarknetBackend
from ...cudnn.batch_norm.backend import CudnnBackend
from ...kernels.errors import BackendError
from ...kernels.gpu.policy import Policy
from ..oracle.bounds import Tolerance


@dataclass(frozen=True)
class Implementation:
    backend: Backend
    tolerance: Tolerance = "strict"
    may_refuse: bool = False
    repeatable: bool = True  # the same input gives the same bits
    with_policy: Callable[[Policy], Backend] | None = None
    label: str = ""  # for a back end that takes part in a second mode

    @property
    def name(self) -> str:
        return self.label or self.backend.name


def _entered(backend: Backend) -> Implementation:
    if isinstance(backend, DarknetBackend):  # it fuses nothing
        return Implementation(backend, may_refuse=True)
    if backend.peer:
        return Implementation(backend, "one_pass", may_refuse=True, repeatable=False)
    return Implementation(
        backend, with_policy=CudaBackend if type(backend) is CudaBackend else None
    )


# The first that is present is the one that the others are compared with directly.
# Of two with one name, the first that is present takes part.
IMPLEMENTATIONS = (
    *map(_entered, BY_NAME.values()),
    replace(_entered(CudnnBackend("graph")), label="cudnn-graph"),
    *(_entered(DarknetBackend(on_host)) for on_host in (False, True)),
)
NAMES = list(dict.fromkeys(impl.name for impl in IMPLEMENTATIONS))


def present(names: Sequence[str] = ()) -> tuple[list[Implementation], dict[str, str]]:
    """Those that can run here, and why the others cannot. A named one must be able to."""
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"backends must be some of {NAMES}, got {unknown}")
    ready: dict[str, Implementation] = {}
    reasons = {}
    for impl in IMPLEMENTATIONS:
        if impl.name in (names or NAMES) and impl.name not in ready:
            try:
                impl.backend.require()
                ready[impl.name] = impl
            except BackendError as error:
                reasons[impl.name] = str(error)
    missing = {name: reason for name, reason in reasons.items() if name not in ready}
    if names and missing:
        raise BackendError("\n".join(f"{name} is missing: {why}" for name, why in missing.items()))
    return list(ready.values()), missing
