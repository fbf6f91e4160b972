"""Fuzzes any batch, group or instance norm against float64. docs/fuzzing.md is the manual."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .findings import Finding, ParityError
    from .fuzzer import fuzz, fuzz_module, replay
    from .generate.strategies import plans, problems, shapes
    from .plain.fuzzer import fuzz_kernels, replay_kernel
    from .plain.problem import KernelProblem
    from .problem import Plan, Problem
    from .report import Report

__all__ = [
    "Finding",
    "KernelProblem",
    "ParityError",
    "Plan",
    "Problem",
    "Report",
    "fuzz",
    "fuzz_kernels",
    "fuzz_module",
    "plans",
    "problems",
    "replay",
    "replay_kernel",
    "shapes",
]
_MODULES = {
    "findings": ("Finding", "ParityError"),
    "fuzzer": ("fuzz", "fuzz_module", "replay"),
    "generate.strategies": ("plans", "problems", "shapes"),
    "plain.fuzzer": ("fuzz_kernels", "replay_kernel"),
    "plain.problem": ("KernelProblem",),
    "problem": ("Plan", "Problem"),
    "report": ("Report",),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `nbnorm check` does not wait for Hypothesis."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
