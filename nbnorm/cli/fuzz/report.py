"""What `nbnorm fuzz` found, as text or as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from ...testing.findings import Finding
from ...testing.report import Report

COLUMNS = {
    "y": ("y",),
    "dx": ("dx", "dresidual"),
    "dweight, dbias": ("dweight", "dbias"),
    "Statistics": ("mean", "invstd", "running_mean", "running_var"),
}
HEADINGS = ("On", "dtype", "Problems", *COLUMNS, "Out of tolerance", "Ill-conditioned", "Refused")
LEGEND = "Each error is the worst against float64, as a share of nbnorm's own tolerance."
MORE = " --verbose adds what was covered, why problems were skipped, and the errors."
CTRL_C = "Ctrl-C"


@dataclass(frozen=True)
class Outcome:
    report: Report
    missing: dict[str, str]
    stopped_by: str | None
    seconds: float


def print_summary(outcome: Outcome, verbose: bool) -> None:
    report = outcome.report
    print(*report.summary(), sep="\n")
    for name, reason in outcome.missing.items():
        print(f"  {name} is missing: {reason}")
    cut = f", and was cut short by {outcome.stopped_by}" if outcome.stopped_by else ""
    print(f"The run took {outcome.seconds:.0f} s{cut}." + MORE * (not verbose))
    for finding in report.findings:
        print(f"\n{finding}\nProblems with a fault of this kind: {finding.occurrences}")
    if verbose:
        print("", *report.details(), "", *_table(report), LEGEND, sep="\n")


def print_json(outcome: Outcome) -> None:
    report = outcome.report
    accuracy = [
        {"on": name, "dtype": dtype, **asdict(entry)}
        for (name, dtype), entry in sorted(report.accuracy.items())
    ]
    document = {
        "ok": not report.findings,
        "examples": report.examples,
        "seed": report.seed,
        "seconds": round(outcome.seconds, 1),
        "stopped_by": outcome.stopped_by,
        "missing": outcome.missing,
        "findings": [_described(finding) for finding in report.findings],
        "summary": report.summary(),
        "refusals": report.refusals,
        "coverage": report.coverage,
        "accuracy": accuracy,
        "table": _table(report),
    }
    print(json.dumps(_finite(document), indent=2))


def _table(report: Report) -> list[str]:
    """Markdown, which reads well in a terminal too."""
    rows: list[tuple[Any, ...]] = [HEADINGS]
    for (name, dtype), entry in sorted(report.accuracy.items()):
        if not any(other.problems for (who, _), other in report.accuracy.items() if who == name):
            continue  # it only ever refused, which is listed elsewhere
        groups = [[entry.worst[o] for o in group if o in entry.worst] for group in COLUMNS.values()]
        worst = [f"{max(shares):.2g}" if shares else "-" for shares in groups]
        counts = entry.past_the_bar, entry.ill_conditioned, entry.refused
        rows.append((name, dtype, entry.problems, *worst, *counts))
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    padded = ([f"{cell:<{width}}" for cell, width in zip(row, widths, strict=True)] for row in rows)
    return [f"| {' | '.join(cells)} |" for cells in padded]


def _described(finding: Finding) -> dict[str, Any]:
    first_seen = finding.first_seen or finding.problem
    problems = {"problem": repr(finding.problem), "first_seen": repr(first_seen)}
    return vars(finding) | problems | {"diagnosis": finding.diagnosis}


def _finite(value: Any) -> Any:
    """JSON has no infinity, and null means that there is no figure: it becomes "inf"."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
