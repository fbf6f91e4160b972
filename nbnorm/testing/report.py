"""The sum of a run's verdicts."""

import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from ..kernels import checks
from .findings import Finding, Verdict
from .problem import Problem

SIZE_BANDS = (64, 4096, 65536)
REASONS = 20  # the commonest; a message that names the shape is another reason each time


@dataclass
class Accuracy:
    """Of one implementation on one dtype."""

    problems: int = 0  # for which it gave results
    past_the_bar: int = 0  # nbnorm's strict one, whichever it is held to
    ill_conditioned: int = 0  # with a channel of which its tolerance can ask little or nothing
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
        self.tried: Counter[str] = Counter()  # problems, by implementation
        self._places: dict[Any, int] = {}
        self._last: Problem | None = None

    def add(self, verdict: Verdict) -> None:
        problem = verdict.problem
        self.examples += 1
        self.tried.update(verdict.tried)
        self._last = problem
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

    def conclude(self) -> None:
        """Put the gravest findings first. A run that judged nothing has not passed."""
        judged = any(accuracy.problems for accuracy in self.accuracy.values())
        if self._last and not judged and not self.findings:
            name, reasons = next(iter(self.refusals.items()))
            detail = f"it skipped all of {self.examples} problems: {reasons.most_common(1)[0][0]}"
            self.findings.append(Finding(self._last, name, "skipped", "", detail))
        self.findings.sort(key=lambda finding: finding.rank)

    def summary(self) -> list[str]:
        """The verdict, and a line for each implementation."""
        found = f"Distinct faults: {len(self.findings)}" if self.findings else "No disagreement"
        lines = [f"{found} in {self.examples} problems from seed {self.seed}."]
        for name in self.tried:
            own = [accuracy for (whose, _), accuracy in self.accuracy.items() if whose == name]
            judged, vague, skipped = (
                sum(getattr(accuracy, count) for accuracy in own)
                for count in ("problems", "ill_conditioned", "refused")
            )
            faults = any(name in finding.parties for finding in self.findings)
            state = "FAILED" if faults else "passed" if judged else "NOT JUDGED"
            lines.append(
                f"  {name}: {state}. Judged {judged}, {vague} of them only in part "
                f"(ill-conditioned); skipped {skipped}."
            )
        return lines

    def details(self) -> list[str]:
        """What was covered, and why problems were skipped."""
        lines = ["Covered:"]
        for aspect, counts in self.coverage.items():
            if counts:
                listed = ", ".join(f"{value} ({count})" for value, count in counts.most_common())
                lines.append(f"  {aspect}: {listed}")
        for name, reasons in self.refusals.items():
            lines += [f"{name} refused {n}: {why}" for why, n in reasons.most_common(REASONS)]
        return lines

    def __str__(self) -> str:
        return "\n".join([*self.summary(), *self.details()])

    def _add_finding(self, finding: Finding) -> None:
        key = (*finding.kind, finding.problem.dtype, finding.problem.training)
        place = self._places.setdefault(key, len(self.findings))
        if place == len(self.findings):
            self.findings.append(finding)
        else:
            known = self.findings[place]
            worse = max(known, finding, key=lambda found: (-found.rank, found.share or 0))
            self.findings[place] = replace(worse, occurrences=known.occurrences + 1)


def _aspects(problem: Problem) -> dict[str, list[str]]:
    values = {
        "offset": problem.offset,
        "scaled": problem.scale != 1,
        "constant": problem.constant,
        "outlier": problem.outlier,
        str(problem.pattern): problem.pattern,
        str(problem.non_finite): problem.non_finite,
        "large weights": problem.weight_scale > 1,
        "tiny weights": problem.weight_scale < 1,
        "zero weights": problem.zero_weights,
        "zeros in dy": problem.zeros_in_dy,
        "dead channels": problem.dead,
        "reused memory": problem.reused,
        "momentum=None": problem.momentum is None,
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


def chosen_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbelow(10**9)
    return checks.integer(seed, "seed", 0)
