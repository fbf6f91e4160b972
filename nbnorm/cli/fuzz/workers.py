"""Judges problems in other processes, so that a crash or a hang costs one problem, not the run."""

import multiprocessing
import os
import queue
import signal
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from ...kernels.errors import BackendError
from ...testing.findings import Announce, Judge, Script, Verdict, script_for
from ...testing.judges.candidate import Candidate
from ...testing.judges.functions import Functions
from ...testing.judges.implementations import present
from ...testing.judges.parity import Parity
from ...testing.problem import Problem
from ..arguments import load
from ..terminal import UsageError, children_ignore_ctrl_c

# A forked child could not use CUDA if this process had.
SPAWN = multiprocessing.get_context("spawn")
START_SECONDS = 300


@dataclass(frozen=True)
class Subject:
    """What to judge: functions, each as package.module:name, or else back ends."""

    targets: dict[str, str] = field(default_factory=dict)
    saved: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # `Candidate`'s
    backends: tuple[str, ...] = ()


@dataclass(frozen=True)
class Greeting:
    script: Script
    missing: dict[str, str]


class Workers:
    """A `Judge` that several threads may call at once."""

    def __init__(self, subject: Subject, count: int, timeout: float) -> None:
        self._all = [_Worker(subject, timeout) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)

    def start(self) -> Greeting:
        with children_ignore_ctrl_c():
            for worker in self._all:
                worker.launch()
        return self._all[0].greeting()

    def __call__(self, problem: Problem) -> Verdict:
        worker = self._idle.get()
        try:
            return worker.judge(problem)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


class _Worker:
    def __init__(self, subject: Subject, timeout: float) -> None:
        self._subject, self._timeout = subject, timeout
        self._process: Any = None
        self._greeting: Greeting | None = None
        self._closed = False

    def launch(self) -> None:
        self._pipe, theirs = SPAWN.Pipe()
        process = SPAWN.Process(target=_serve, args=(self._subject, theirs))
        process.start()
        theirs.close()
        self._process, self._greeting = process, None

    def greeting(self) -> Greeting:
        if self._greeting is None:
            try:
                answer = self._receive(START_SECONDS)
            except _Lost as fate:
                raise UsageError(f"the process {fate} before its first problem") from None
            if isinstance(answer, str):
                raise UsageError(answer)
            self._greeting = answer
        return self._greeting

    def judge(self, problem: Problem) -> Verdict:
        if self._closed:
            raise UsageError("the run was stopped")
        if not self._process.is_alive():
            self.launch()
        self.greeting()
        verdict, final = Verdict(problem), False
        try:
            self._pipe.send(problem)
            while not final:
                verdict, final = self._receive(self._timeout)
        except (_Lost, BrokenPipeError) as fate:
            verdict.fatal = True
            running = verdict.tried[-1] if verdict.tried else "the float64 reference"
            verdict.add(running, "crash", "", f"the process {fate}")
        if verdict.fatal:
            self._stop()
        return verdict

    def close(self) -> None:
        self._closed = True
        if self._process is not None:
            self._stop()

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self, seconds: float) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(seconds)
            code = self._process.exitcode or 0
            if code < 0:
                raise _Lost(f"was killed by {signal.Signals(-code).name}") from None
            raise _Lost(f"exited with status {code}") from None
        raise _Lost(f"gave no answer in {seconds:g} s")


class _Lost(Exception):
    """What became of a process."""


def _serve(subject: Subject, pipe: Connection) -> None:
    """Sends a greeting or an error; then each verdict as it grows, with whether it is final."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops it
    os.dup2(2, 1)  # what a candidate prints must not get into the JSON
    sys.stdout = sys.stderr
    try:
        judge, greeting = _prepare(subject, lambda verdict: pipe.send((verdict, False)))
    except (UsageError, BackendError) as error:
        pipe.send(str(error))
        return
    try:
        pipe.send(greeting)
        while True:
            pipe.send((judge(pipe.recv()), True))
    except (EOFError, ConnectionError):
        return  # the parent has gone


def _prepare(subject: Subject, announce: Announce) -> tuple[Judge, Greeting]:
    if not subject.targets:
        implementations, missing = present(subject.backends)
        script = script_for([impl.name for impl in implementations])
        return Parity(implementations, announce), Greeting(script, missing)
    loaded = {role: load(target) for role, target in subject.targets.items()}
    try:
        functions = Functions(loaded, subject.saved, subject.targets)
        candidate = Candidate(functions, **subject.options, announce=announce)
    except (ImportError, ValueError) as error:
        raise UsageError(error) from error
    return candidate, Greeting(candidate.script(), {})
