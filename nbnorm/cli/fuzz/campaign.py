"""One run of `nbnorm fuzz`: judge every problem, then shrink one fault of each kind."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from ...testing.findings import Finding, Verdict
from ...testing.fuzzer import smallest, with_script
from ...testing.generate.scope import Scope
from ...testing.generate.strategies import draw_problems
from ...testing.problem import Problem
from ...testing.report import Report, chosen_seed
from ..terminal import UsageError, ctrl_c_is_never_lost, progress_bar
from .report import CTRL_C, Outcome
from .workers import Workers

BACKLOG = 2000  # problems drawn ahead, so that one slow problem leaves no process idle
CRASHES_PER_JOB = 3  # each one costs a new process
SHRINKING_SHARE = 0.25  # of the time limit, on top of it


def campaign(
    workers: Workers, scope: Scope, examples: int, seed: int | None, jobs: int, time_limit: float
) -> Outcome:
    started, threads = time.monotonic(), ThreadPoolExecutor(jobs)
    run = _Run(workers, threads, scope, jobs)
    report, greeting, stopped = Report(chosen_seed(seed)), None, None
    try:
        greeting = workers.start()
        with ctrl_c_is_never_lost(), progress_bar() as progress:
            task = progress.add_task("", total=examples)
            problems = islice(draw_problems(scope, report.seed), examples)
            for verdict in run.verdicts(problems, started + time_limit):
                report.add(verdict)
                progress.update(task, advance=1, description=f"{len(report.findings)} faults")
            report.conclude()
            shrunk = run.shrunk(report.findings, time.monotonic() + SHRINKING_SHARE * time_limit)
            if report.findings:
                tracked = progress.track(shrunk, len(report.findings), description="shrinking")
                for place, found in enumerate(tracked):
                    report.findings[place] = found
    except KeyboardInterrupt:
        stopped = CTRL_C
        report.conclude()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        workers.close()
    if not stopped and report.examples < examples:
        if not report.examples:
            raise UsageError(f"--time-limit {time_limit} ran out before the first problem")
        stopped = "too many crashes" if run.crashed_too_often else "the time limit"
    if greeting:
        report.findings = [with_script(found, greeting.script) for found in report.findings]
    missing = greeting.missing if greeting else {}
    return Outcome(report, missing, stopped, time.monotonic() - started)


class _Run:
    def __init__(
        self, workers: Workers, threads: ThreadPoolExecutor, scope: Scope, jobs: int
    ) -> None:
        self._workers, self._threads, self._scope, self._jobs = workers, threads, scope, jobs
        self._fatal: list[Problem] = []

    @property
    def crashed_too_often(self) -> bool:
        return len(self._fatal) >= CRASHES_PER_JOB * self._jobs

    def verdicts(self, problems: Iterator[Problem], deadline: float) -> Iterator[Verdict]:
        """In the problems' order, so that the report does not depend on the number of jobs."""

        def stopped() -> bool:
            return self.crashed_too_often or time.monotonic() > deadline

        def judge(problem: Problem) -> list[Verdict]:
            if stopped():
                return []
            verdict = self._workers(problem)
            self._fatal += [problem] * verdict.fatal
            return [verdict]

        pending: deque[Future[list[Verdict]]] = deque()
        for problem in problems:
            pending.append(self._threads.submit(judge, problem))
            while pending and (pending[0].done() or len(pending) > BACKLOG):
                yield from pending.popleft().result()
            if stopped():
                break
        for future in pending:
            yield from future.result()

    def shrunk(self, findings: list[Finding], deadline: float) -> Iterator[Finding]:
        def judge(problem: Problem) -> Verdict:
            return self._workers(problem) if time.monotonic() < deadline else Verdict(problem)

        def shrink(finding: Finding) -> Finding:
            if finding.problem in self._fatal:
                return finding
            return smallest(finding, judge, self._scope)

        return self._threads.map(shrink, findings)
