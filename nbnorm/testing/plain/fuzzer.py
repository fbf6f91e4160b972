"""`fuzz_kernels`: takes a file's kernels through the compiler, the simulator and the GPU."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from ...kernels.errors import BackendError
from ..findings import ParityError
from ..report import chosen_seed
from .findings import KernelFinding, KernelReport, Outcome
from .problem import DTYPES, KernelProblem, flattened, require_dtypes
from .source import PARAMETERS, UnusableFile, other_kernels
from .worker import Task

File = str | os.PathLike[str] | ModuleType
# What the simulator finds comes with a line, and a kernel that hangs there never reaches the GPU.
PLACES = {None: ("simulator", "cuda"), "cpu": ("simulator",), "cuda": ("cuda",)}
ENVIRONMENTS = {
    "compiler": {"NUMBA_ENABLE_CUDASIM": "0"},
    "simulator": {"NUMBA_ENABLE_CUDASIM": "1", "NUMBA_DISABLE_JIT": "1"},
    "cuda": {"NUMBA_ENABLE_CUDASIM": "0"},
}
TIME_LIMIT = 80
LOADING_SECONDS, COMPILING_SECONDS, LAUNCH_SECONDS = 300, 30, 10


def fuzz_kernels(
    file: File,
    *,
    only: Sequence[str] = (),
    device: str | None = None,
    dtypes: Sequence[str] = DTYPES,
    shapes: Sequence[Sequence[int]] = (),
    max_size: int | None = None,
    examples: int = 200,
    seed: int | None = None,
    time_limit: float = TIME_LIMIT,
    timeout: float | None = None,
) -> KernelReport:
    """Judge each of the ten plain kernels that a file or module has, on many launches and inputs.

    It raises `ParityError` for a fault, and `ValueError` for a kernel that could not be run.

    Args:
        only: the names of some of the kernels.
        device: "cpu" for the simulator alone, or "cuda" for the GPU alone. By default the
            simulator, and then the GPU if there is one.
        shapes: to keep to. The axes after the second count as one.
        examples: launches for each kernel in each place.
        time_limit: the seconds after which each kernel gets only one more launch.
        timeout: the seconds after which a launch has hung.

    Example:
        >>> import pathlib, nbnorm.kernels
        >>> plain = pathlib.Path(nbnorm.kernels.__file__).with_name("plain.py")
        >>> fuzz_kernels(plain, only=["add_bias_kernel"], examples=5).findings
        []
    """
    report = KernelReport(_path(file), chosen_seed(seed))
    task = task_for(report, only, dtypes, shapes, max_size, examples)
    return _raise_for(run(report, task, device, time_limit, timeout))


def replay_kernel(problem: KernelProblem, file: File, device: str = "cpu") -> KernelReport:
    """Judge one launch again, as the script of a failure does.

    Example:
        >>> import pathlib, nbnorm.kernels
        >>> plain = pathlib.Path(nbnorm.kernels.__file__).with_name("plain.py")
        >>> replay_kernel(KernelProblem("fast_mean_kernel", (2, 3, 5), 2, 3), plain).findings
        []
    """
    report = KernelReport(_path(file), None)
    task = task_for(report, [problem.kernel], [problem.dtype])._replace(problem=problem)
    return _raise_for(run(report, task, device))


def _path(file: File) -> str:
    return os.fspath(str(file.__file__) if isinstance(file, ModuleType) else file)


def _raise_for(report: KernelReport) -> KernelReport:
    if report.findings:
        error = ParityError(report.findings[0])
        error.add_note(str(report))
        raise error
    if report.unjudged:
        raise ValueError(str(report))
    return report


def task_for(
    report: KernelReport,
    only: Sequence[str],
    dtypes: Sequence[str],
    shapes: Sequence[Sequence[int]] = (),
    max_size: int | None = None,
    examples: int = 1,
) -> Task:
    """It checks the options."""
    if isinstance(only, str) or not {*only} <= PARAMETERS.keys():
        raise ValueError(f"only must be a list of some of {', '.join(PARAMETERS)}; got {only!r}")
    require_dtypes(dtypes)
    if any(len(shape) < 2 or min(shape) < 1 for shape in shapes):
        raise ValueError(f"a shape must be two or more positive integers, got {shapes!r}")
    if examples < 1:
        raise ValueError(f"examples must be 1 or more, got {examples}")
    flat = [flattened(shape) for shape in shapes]
    return Task(report.file, "", only, dtypes, max_size, flat, examples, report.seed or 0)


def run(
    report: KernelReport,
    task: Task,
    device: str | None,
    time_limit: float = TIME_LIMIT,
    timeout: float | None = None,
) -> KernelReport:
    """Fills in the report as it goes, so that it is of use after Ctrl-C."""
    if device not in PLACES:
        raise ValueError(f'device must be "cpu" or "cuda", got {device!r}')
    deadline = time.monotonic() + time_limit
    task = task._replace(patience=timeout or task.patience)
    for place in ("compiler", *PLACES[device]):
        faulty = [finding.kernel for finding in report.findings]
        if faulty and not (rest := [name for name in report.kernels if name not in faulty]):
            break
        seconds = deadline - time.monotonic() if place != "compiler" else float("inf")
        seconds = max(seconds, time_limit / 3)  # the last place may have used it all
        here = task._replace(place=place, only=rest if faulty else task.only, seconds=seconds)
        try:
            for outcome in _outcomes(here, timeout or LAUNCH_SECONDS):
                report.outcomes.append(outcome)
        except BackendError as error:
            if place == device:
                raise
            report.missing[place] = str(error)
    if not task.only:
        report.ignored = other_kernels(task.file)
    return report


def _outcomes(task: Task, timeout: float) -> Iterator[Outcome]:
    """A process that dies or hangs costs only the kernel that it was running."""
    # A launch on a GPU may compile first. The simulator stops one by itself, with its line.
    timeout += COMPILING_SECONDS if task.place == "cuda" else LOADING_SECONDS
    while True:
        with _worker(task) as pipe:
            if (left := _receive(pipe, LOADING_SECONDS)) in ("hang", "crash"):
                raise UnusableFile(f"cannot load {task.file}: it ends in a {left}")
            problem = None
            while left and not isinstance(news := _receive(pipe, timeout), str):
                problem = news if isinstance(news, KernelProblem) else None
                if isinstance(news, Outcome):
                    left.remove(news.kernel)
                    yield news
        if problem:
            detail = f"no answer in {timeout:g} s" if news == "hang" else "its process died"
            finding = KernelFinding(os.path.abspath(task.file), problem, task.place, news, detail)
            left.remove(problem.kernel)
            yield Outcome(problem.kernel, task.place, finding=finding)
        elif left and left == task.only:
            raise UnusableFile(f"{task.file} ends in a {news} before {left[0]} is launched")
        if not left:
            return
        task = task._replace(only=left)


def _receive(pipe: Connection, seconds: float) -> Any:
    """A message, or else "hang" or "crash"."""
    try:
        message = pipe.recv() if pipe.poll(seconds) else "hang"
    except (EOFError, ConnectionError):
        return "crash"
    if isinstance(message, Exception):
        raise message
    return message


@contextmanager
def _worker(task: Task) -> Iterator[Connection]:
    """Not by `multiprocessing`, which would run the caller's script again."""
    ours, theirs = Pipe()
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    process = subprocess.Popen(
        [sys.executable, "-BPc", f"import {Task.__module__} as m; m.main()", str(theirs.fileno())],
        env=os.environ | path | ENVIRONMENTS[task.place],
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=2,  # what a kernel prints must not get into the results
        process_group=0,  # Ctrl-C is for the caller
    )
    theirs.close()
    try:
        with ours:
            ours.send(task)
            yield ours
    finally:
        process.kill()
        process.wait()
