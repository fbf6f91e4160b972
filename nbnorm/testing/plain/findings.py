"""What fuzzing a file of plain kernels finds."""

import linecache
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import NamedTuple

from .problem import KernelProblem

# The ways to fail, each as it follows a kernel's name.
CHECKS = {
    "compile": "does not compile",
    "launch": "cannot be launched",
    "error": "raises",
    "hang": "hangs",
    "crash": "crashes",
    "memory": "touches memory that it must not",
    "race": "has a race",
    "barrier": "misuses a barrier",
    "float64": "gives a wrong result",
    "repeat": "gives results that change between two runs",
}
PLACES = {"compiler": "the compiler", "simulator": "the simulator", "cuda": "the GPU"}


class Line(NamedTuple):
    """Of the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def source(self) -> str:
        linecache.checkcache(self.file)  # it may have been mended since
        return linecache.getline(self.file, self.number).strip()


class Fault(Exception):
    """One way in which a launch failed. Without a line, that is taken from the traceback."""

    def __init__(self, check: str, detail: str, line: Line | None = None) -> None:
        super().__init__(detail)
        self.check, self.detail, self.line = check, detail, line


class NotSimulated(Exception):
    """The kernel uses something that only a GPU can run."""


class TooSlow(Exception):
    """A launch was making progress on the simulator, but was given up."""


@dataclass(frozen=True)
class KernelFinding:
    """A kernel's fault, on the smallest problem that shows it."""

    file: str
    problem: KernelProblem
    place: str  # a key of `PLACES`
    check: str  # a key of `CHECKS`
    detail: str
    line: Line | None = None

    @property
    def kernel(self) -> str:
        return self.problem.kernel

    @property
    def script(self) -> str:
        device = ', device="cuda"' * (self.place == "cuda")
        return (
            "from nbnorm.testing import KernelProblem, replay_kernel\n\n"
            f"problem = {self.problem}\n"
            f"replay_kernel(problem, {self.file!r}{device})  # problem.arguments() has the arrays\n"
        )

    def __str__(self) -> str:
        problem, where = self.problem, f" on {PLACES[self.place]}" * (self.place != "compiler")
        lines = [f"{self.kernel} {CHECKS[self.check]}{where}: {self.detail}"]
        if self.line:
            lines.append(f"  {self.line}: {self.line.source}")
        if self.place != "compiler":
            tensors = f"tensors of shape {problem.shape} in {problem.dtype}"
            lines.append(f"Grid {problem.blocks}, block {problem.threads}, {tensors}.")
            lines += _inputs(problem) if prod(problem.shape) <= 8 else []
        return "\n".join([*lines, "To reproduce it:", "", self.script])


def _inputs(problem: KernelProblem) -> list[str]:
    arguments = problem.arguments()
    if not problem.signature.updates:
        del arguments[problem.signature.written]
    return [f"  {name} = {' '.join(str(value).split())}" for name, value in arguments.items()]


@dataclass
class Outcome:
    """Of one kernel in one place."""

    kernel: str
    place: str
    judged: int = 0  # problems
    finding: KernelFinding | None = None
    skipped: str = ""  # why
    left_out: int = 0  # problems, for want of time


@dataclass
class KernelReport:
    """Print it."""

    file: str
    seed: int | None
    outcomes: list[Outcome] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # why a place was left out
    ignored: list[str] = field(default_factory=list)  # kernels that have none of the ten names

    @property
    def findings(self) -> list[KernelFinding]:
        return [outcome.finding for outcome in self.outcomes if outcome.finding]

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(outcome.kernel for outcome in self.outcomes))

    @property
    def unjudged(self) -> list[str]:
        """The kernels that neither ran nor failed to compile."""
        seen = {each.kernel for each in self.outcomes if each.finding or _ran(each)}
        return [kernel for kernel in self.kernels if kernel not in seen]

    def __str__(self) -> str:
        faulty, kernels = len(self.findings), self.kernels
        verdict = "FAIL" if faulty else "INCOMPLETE" if self.unjudged else "PASS"
        seed = f", with seed {self.seed}" * (self.seed is not None)
        found = f"a fault in {faulty} of" if faulty else "no fault found in"
        tested = _counted(len(kernels), "kernel", "kernels")
        lines = [f"{verdict}: {found} {tested} of {self.file}{seed}."]
        if any(outcome.left_out for outcome in self.outcomes):
            lines[0] += " Some launches were left out: raise --time-limit or --timeout."
        for kernel in kernels:
            told = (_told(each) for each in self.outcomes if each.kernel == kernel)
            lines.append(f"  {kernel}: {'; '.join(told)}")
        lines += (f"  {name}: not tested, as it has none of the ten names" for name in self.ignored)
        lines += (f"Not tried on {PLACES[place]}: {why}" for place, why in self.missing.items())
        return "\n".join(lines)


def _ran(outcome: Outcome) -> bool:
    return outcome.place != "compiler" and outcome.judged > 0 and not outcome.skipped


def _told(outcome: Outcome) -> str:
    place = PLACES[outcome.place]
    if outcome.finding:
        return CHECKS[outcome.finding.check]
    if outcome.skipped:
        return f"not run on {place}, since {outcome.skipped}"
    if outcome.place == "compiler":
        return "compiles"
    cut = f", with no time for {outcome.left_out} more" * bool(outcome.left_out)
    return f"right on {_counted(outcome.judged, 'launch', 'launches')} on {place}{cut}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"
