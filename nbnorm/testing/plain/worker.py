"""The process that judges a file's kernels in one place.

The simulator must stand in for `numba.cuda` before the file is loaded, and a GPU that has hung or
faulted is lost to its process. So each place has a process of its own.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ...kernels.errors import BackendError
from .draws import Scope, draw, shrink
from .findings import Fault, KernelFinding, NotSimulated, Outcome, TooSlow
from .places import Compiler, Gpu, Place, Simulator
from .problem import KernelProblem
from .source import MOST_THREADS, KernelFile, UnusableFile

SHRINKING_SECONDS = 2


class Task(NamedTuple):
    file: str
    place: str
    only: Sequence[str]  # the kernels. If empty, all that the file has
    dtypes: Sequence[str]
    max_size: int | None = None
    shapes: Sequence[tuple[int, int, int]] = ()
    examples: int = 1
    seed: int = 0
    seconds: float = float("inf")  # for all the kernels
    patience: float = 2  # the seconds after which a small launch has hung on the simulator
    problem: KernelProblem | None = None  # to replay, in place of any that are drawn


def serve(task: Task, send: Callable[[Any], None]) -> None:
    """Sends the kernels' names. Then, for each, every problem as it begins, and an `Outcome`."""
    makers: dict[str, Callable[[], Place]] = {"compiler": Compiler, "cuda": Gpu}
    place = Simulator(task.patience) if task.place == "simulator" else makers[task.place]()
    file = KernelFile(task.file, task.only, simulated=task.place == "simulator")
    deadline = time.monotonic() + task.seconds
    send(names := list(file.kernels))
    for done, name in enumerate(names):
        campaign = _Campaign(task, file, name, place, send)
        send(campaign.run((deadline - time.monotonic()) / (len(names) - done)))
        if campaign.may_have_lost_the_gpu:
            return


class _Campaign:
    """One kernel's problems, up to its first fault."""

    def __init__(
        self, task: Task, file: KernelFile, name: str, place: Place, send: Callable[[Any], None]
    ) -> None:
        self._task, self._file, self._place, self._send = task, file, place, send
        simulated = task.place != "cuda"
        self._scope = Scope(name, file.launched, simulated, task.dtypes, task.max_size, task.shapes)
        self._outcome, self.may_have_lost_the_gpu = Outcome(name, task.place), False

    def run(self, seconds: float) -> Outcome:
        outcome, deadline = self._outcome, time.monotonic() + seconds
        for number, problem in enumerate(self._problems()):
            try:
                if number and time.monotonic() > deadline:
                    raise TooSlow
                if self._fails(problem):
                    self._shrink(problem)
                    break
                outcome.judged += 1
            except TooSlow:
                outcome.left_out += 1
            except NotSimulated as reason:
                outcome.skipped = str(reason)
                break
        return outcome

    def _problems(self) -> list[KernelProblem]:
        task, name = self._task, self._scope.kernel
        if task.problem:
            return [task.problem]
        if task.place == "compiler":
            largest = KernelProblem(name, (1, 1, 1), 1, MOST_THREADS)  # for its launch bounds
            return [self._file.launched(replace(largest, dtype=dtype)) for dtype in task.dtypes]
        if problems := draw(self._scope, task.seed, task.examples):
            return problems
        self._outcome.skipped = "no problem is small enough for its launch and the sizes asked for"
        return []

    def _shrink(self, problem: KernelProblem) -> None:
        if not self._task.problem and self._task.place != "compiler":
            shrink(problem, self._scope, self._fails, SHRINKING_SECONDS)

    def _fails(self, problem: KernelProblem) -> bool:
        """After a first fault, only another of its kind counts. The last one is kept."""
        if self.may_have_lost_the_gpu:
            return False
        self._send(problem)
        try:
            self._place.judge(self._file.kernels[problem.kernel], problem)
            return False
        except (NotSimulated, TooSlow):
            if self._outcome.finding:
                return False
            raise
        except Exception as error:  # the user's code can fail in any way
            cause = f"{type(error).__name__}: {error}"
            fault = error if isinstance(error, Fault) else Fault("error", cause)
            line = fault.line or self._file.line_of(error)
            self.may_have_lost_the_gpu = self._task.place == "cuda" and fault is not error
        if (earlier := self._outcome.finding) and earlier.check != fault.check:
            return False
        where = str(self._file.path), problem, self._task.place
        self._outcome.finding = KernelFinding(*where, fault.check, fault.detail, line)
        return True


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    try:
        serve(pipe.recv(), pipe.send)
    except (UnusableFile, BackendError) as error:
        pipe.send(error)
