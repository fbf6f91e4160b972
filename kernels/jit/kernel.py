"""What marks a function as a kernel. The GPU and the CPU each add the properties that they need."""

from dataclasses import dataclass
from functools import update_wrapper
from typing import Any


@dataclass(eq=False, repr=False)
class Kernel:
    source: Any  # a Python function, which a compiler or the simulator specializes

    def __post_init__(self) -> None:
        update_wrapper(self, self.source)  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        """Its path below gpu/ or cpu/, as nhwc_persistent_backward."""
        _, *path = self.source.__module__.rpartition("kernels.")[2].split(".")
        return "_".join([*path, self.source.__name__])

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def __reduce__(self) -> str:
        return self.source.__name__
