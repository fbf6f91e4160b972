"""Runs every GPU kernel under compute-sanitizer's memcheck, racecheck and synccheck.

Each tool must also report a planted fault, or its silence would prove nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.gpu.codegen.variants import all_variants

from ..support import ROOT

TOOLS = {  # its options, and what it says of its planted fault
    "memcheck": (
        # CuPy probes for device attributes with calls that fail, and nbnorm checks its own.
        ["--padding", "4096", "--report-api-errors", "no"],
        "Invalid __global__ write",
    ),
    "racecheck": (["--racecheck-num-workers", "2"], "Race reported"),
    "synccheck": ([], "Barrier error"),
}
PLANTED = "planted"
STARTED, PASSED, LAUNCHED = "started:", "passed:", "launched:"
REPORTED = 86  # the exit status that the sanitizer is told to give
FIRST_PORT, PORTS_EACH = 49152, 64  # by which a sanitizer may reach its child
LINES_SHOWN = 24


class Outcome(NamedTuple):
    tool: str
    subject: str  # a dtype, or PLANTED
    status: int | None  # None after the time limit
    output: str
    seconds: float

    def marked(self, mark):
        lines = self.output.splitlines()
        return [line.removeprefix(mark).strip() for line in lines if line.startswith(mark)]

    def fault(self):
        if self.status is None:
            return f"timed out in {self.marked(STARTED)[-1:] or 'its start'}"
        if self.subject == PLANTED:
            found = self.status != 0 and TOOLS[self.tool][1] in self.output
            return None if found else "the planted fault was not reported"
        summaries = [line for line in self.output.splitlines() if "SUMMARY: " in line]
        if self.status or not summaries or not all("SUMMARY: 0 " in line for line in summaries):
            return f"exit status {self.status}, {(summaries or ['no summary'])[-1].strip('= ')}"
        wanted = {variant.name for variant in all_variants([FLOATS[self.subject]])}
        missed = sorted(wanted - set(self.marked(LAUNCHED)))
        return f"never launched: {', '.join(missed)}" if missed else None

    def remarks(self):
        """All but the progress, with the trial that was running before each remark."""
        lines, trial = [], []
        for line in self.output.splitlines():
            if line.startswith(STARTED):
                trial = [line]
            elif not line.startswith((PASSED, LAUNCHED)):
                lines, trial = [*lines, *trial, line], []
        return lines


def sanitize(tool, subject, port, timeout):
    command = [
        *("compute-sanitizer", "--tool", tool, *TOOLS[tool][0], "--port", str(port)),
        *("--error-exitcode", str(REPORTED), "--print-limit", "20", "--show-backtrace", "device"),
        *(sys.executable, "-m", "tests.stress.sanitized"),
        *((PLANTED, tool) if subject == PLANTED else ("workload", subject)),
    ]
    pipes, start = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, time.monotonic()
    environment = {**os.environ, "NBNORM_COOPERATIVE": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, errors="replace", start_new_session=True, **pipes
    ) as process:
        try:
            output, status = process.communicate(timeout=timeout)[0], process.returncode
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the sanitizer's child too
            output, status = process.communicate()[0], None
    return Outcome(tool, subject, status, output, time.monotonic() - start)


def report(outcomes):
    print(f"{'tool':10} {'on':9} {'trials':>6} {'kernels':>7} {'seconds':>7}  result")
    for each in outcomes:
        counts = f"{len(each.marked(PASSED)):6} {len(each.marked(LAUNCHED)):7} {each.seconds:7.0f}"
        good = "reported, as it must be" if each.subject == PLANTED else "clean"
        print(f"{each.tool:10} {each.subject:9} {counts}  {each.fault() or good}")
    launched = {name for each in outcomes for name in each.marked(LAUNCHED)}
    print(f"{len(launched)} of the {len(all_variants())} kernel variants were launched")
    for each in outcomes:
        if each.fault():
            print(f"\n{each.tool} on {each.subject}:", *each.remarks()[:LINES_SHOWN], sep="\n  ")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress.sanitize", description=__doc__)
    parser.add_argument("--tool", choices=TOOLS, action="append", help="default: all")
    parser.add_argument("--dtype", choices=FLOATS, action="append", help="default: all")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--log", type=Path, help="a file for all output and the variants launched")
    options = parser.parse_args()
    if shutil.which("compute-sanitizer") is None:
        parser.error("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    runs = product(options.tool or TOOLS, [*(options.dtype or FLOATS), PLANTED])
    with ThreadPoolExecutor(options.jobs) as pool:
        started = [
            pool.submit(sanitize, *run, FIRST_PORT + PORTS_EACH * index, options.timeout)
            for index, run in enumerate(runs)
        ]
    outcomes = [future.result() for future in started]
    report(outcomes)
    if options.log:
        options.log.write_text("".join(f"# {o.tool} on {o.subject}\n{o.output}" for o in outcomes))
    return int(any(outcome.fault() for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
