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


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `nbnorm check` does not wait for Hypothesis."""
    if name in __all__:
        for home in (
            "problem",
            "findings",
            "report",
            "plain.fuzzer",
            "generate.strategies",
            "fuzzer",
        ):
            members = vars(import_module(f"{__name__}.{home}"))
            if name in members:
                return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
