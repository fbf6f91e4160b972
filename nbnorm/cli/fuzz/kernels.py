"""`nbnorm fuzz --kernels`: a file with the user's own plain kernels."""

import argparse
import json
from dataclasses import asdict

from ...testing.plain.findings import KernelReport
from ...testing.plain.fuzzer import TIME_LIMIT, run, task_for
from ...testing.plain.problem import DTYPES
from ...testing.report import chosen_seed
from ..terminal import INTERRUPTED, UsageError


def fuzz_file(options: argparse.Namespace) -> int:
    report, interrupted = KernelReport(options.kernels, chosen_seed(options.seed)), False
    drawn = options.dtype or DTYPES, options.shape or (), options.max_size, options.examples
    try:
        task = task_for(report, options.only or (), *drawn)
        run(report, task, options.device, options.time_limit or TIME_LIMIT, options.timeout)
    except ValueError as error:
        raise UsageError(error) from error
    except KeyboardInterrupt:
        interrupted = True
    if options.json:
        _print_json(report, interrupted)
    else:
        stopped = ["Stopped by Ctrl-C. So far:"] * interrupted
        print(*stopped, report, *report.findings, sep="\n\n")
    if interrupted:
        return INTERRUPTED
    return 1 if report.findings else 2 if report.unjudged else 0


def _print_json(report: KernelReport, interrupted: bool) -> None:
    document = asdict(report) | {
        "ok": not (report.findings or report.unjudged or interrupted),
        "findings": [asdict(each) | {"script": each.script} for each in report.findings],
    }
    print(json.dumps(document, indent=2))
