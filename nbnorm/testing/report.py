"""The sum of a run's verdicts."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from .findings import Finding, Verdict
from .problem import Problem

SIZE_BANDS = (64, 4096, 65536)


@dataclass
class Accuracy:
    """Of one implementation on one dtype."""

    problems: int = 0  # for which it gave results
    past_the_bar: int = 0  # nbnorm's strict one, whichever it is held to
    ill_conditioned: int = 0  # with a channel of which its tolerance can ask nothing
    refused: int = 0  # in whole or in part
    worst: dict[str, float] = field(default_factory=dict)  # by output, as a share of the tolerance


class Report:
    """What a run covered and found."""

    def __init__(self, seed: int) -> None:
        self.seed, self.examples = seed, 0
        self.coverage: dict[str, Counter[str]] = defaultdict(Counter)
        self.accuracy: dict[tuple[str, str], Accuracy] = defaultdict(Accuracy)
        self.refusals: dict[str, Counter[str]] = defaultdict(Counter)
        self.findings: list[Finding] = []  # one of each kind, for each dtype and mode
        self._places: dict[Any, int] = {}

    def add(self, verdict: Verdict) -> None:
        problem = verdict.problem
        self.examples += 1
        for aspect, values in {**_aspects(problem), "checks": verdict.checks}.items():
            self.coverage[aspect].update(values)
        for name, shares in verdict.shares.items():
            accuracy = self.accuracy[name, problem.dtype]
            accuracy.problems += 1
            accuracy.past_the_bar += max(shares.values()) > 1
            accuracy.ill_conditioned += name in verdict.ill_conditioned
            for output, share in shares.items():
                accuracy.worst[output] = max(share, accuracy.worst.get(output, 0.0))
        for name, reason in verdict.refusals.items():
            self.refusals[name][reason] += 1
            self.accuracy[name, problem.dtype].refused += 1
        for finding in verdict.findings:
            self._add_finding(finding)

    def __str__(self) -> str:
        lines = [f"{self.examples} problems from seed {self.seed}"]
        for aspect, counts in self.coverage.items():
            if counts:
                listed = ", ".join(f"{value} ({count})" for value, count in counts.most_common())
                lines.append(f"  {aspect}: {listed}")
        for name, reasons in self.refusals.items():
            lines += [f"{name} refused {count}: {why}" for why, count in reasons.most_common()]
        return "\n".join(lines)

    def _add_finding(self, finding: Finding) -> None:
        key = (*finding.kind, finding.problem.dtype, finding.problem.training)
        place = self._places.setdefault(key, len(self.findings))
        if place == len(self.findings):
            self.findings.append(finding)
        else:
            known = self.findings[place]
            worse = finding if (finding.share or 0) > (known.share or 0) else known
            self.findings[place] = replace(worse, occurrences=known.occurrences + 1)


def _aspects(problem: Problem) -> dict[str, list[str]]:
    values = {
        "offset": problem.offset,
        "scaled": problem.scale != 1,
        "constant": problem.constant,
        "outlier": problem.outlier,
    }
    absent = [name for name in ("weight", "bias", "running") if not getattr(problem, name)]
    axes = problem.channel_axes
    return {
        "dtype": [problem.dtype],
        "layout": [problem.layout],
        "view": [problem.view],
        "rank": [str(len(problem.shape))],
        "channel axis": ["several" if len(axes) > 1 else "1" if axes == (1,) else "another"],
        "elements": [_band(prod(problem.shape))],
        "in a channel": [_band(problem.count)],
        "mode": ["training" if problem.training else "inference"],
        "fusion": [f"{'residual + ' * problem.residual}{problem.activation or 'identity'}"],
        "values": [name for name, chosen in values.items() if chosen] or ["plain"],
        "absent": absent,
        "plan": [str(problem.plan.family)] if problem.plan else [],
    }


def _band(size: int) -> str:
    return next((f"to {top}" for top in SIZE_BANDS if size <= top), f"over {SIZE_BANDS[-1]}")
