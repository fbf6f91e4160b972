"""Names the known convention or slip, if any, that gives a wrong result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..findings import Finding, judged_shares
from ..oracle.bounds import CaseBounds, Tolerance
from ..oracle.cases import RUNNING_STATE, Case, channels_of
from ..oracle.tolerances import ErrorBound
from ..reference import Floats, backward, share_of_the_batch, total

COMMON_EPS = (1e-5, 2e-5, 1e-4, 1e-3, 1e-6)
COMMON_MOMENTA = (0.1, 0.01)
LONGEST = 2**17  # values that a diagnosis looks at: it works out a dozen references
BETTER_BY = 10  # a convention must explain most of the error, not just nudge it under the tolerance
NOISE = 0.03  # about the share of the tolerance that honest rounding takes
DIVISORS = ("the n variance (biased)", "the n-1 variance (unbiased)")
LOOSER: dict[Tolerance, str] = {
    "two_pass": "a rounded mean or a long plain sum, which only the strict tolerance forbids",
    "one_pass": "the precision that a variance of E[x^2] - E[x]^2 loses far from 0",
}


@np.errstate(all="ignore")
def diagnose(
    case_bounds: CaseBounds, tolerance: Tolerance, finding: Finding, result: Any
) -> tuple[str, ...]:
    """The best match first, and with it any that this case cannot tell from it."""
    if finding.passes_under:
        return (LOOSER[finding.passes_under],)
    output, case = finding.output, case_bounds.case
    if finding.problem.non_finite or finding.problem.count > LONGEST:
        return ()
    if case.x.size > LONGEST and finding.index and not case.num_groups:
        channel = finding.index[min(1, len(finding.index) - 1)]
        part = slice(channel, channel + LONGEST // finding.problem.count)
        case_bounds, result = (
            CaseBounds(case.channels(part)),
            channels_of({"it": result}, part)["it"],
        )
    bound = case_bounds.under(tolerance)[output]

    def distance(exact: Floats) -> float:
        return float(judged_shares(ErrorBound(exact, bound.allowed), result).max())

    distances = {name: distance(exact) for name, exact in _alternatives(case_bounds, output)}
    best = min(distances.values(), default=np.inf)
    near = min(1, distance(bound.exact) / BETTER_BY, NOISE + 2 * best)
    matches = (name for name in distances if distances[name] <= near)
    return tuple(sorted(matches, key=distances.__getitem__))


def says_no_less(causes: tuple[str, ...], known: tuple[str, ...]) -> bool:
    """A loss of precision is only a guess, which a plainer case may well refute."""
    unsure = not known or known[-1] in LOOSER.values()
    return unsure or set() < set(causes) <= set(known)


def _alternatives(case_bounds: CaseBounds, output: str) -> Iterator[tuple[str, Floats]]:
    for name, case in _other_cases(case_bounds, output):
        if bound := case.bars().get(output):
            yield name, bound.exact
    exact, bounds = case_bounds.exact, case_bounds.under("strict")
    if output == "invstd":
        yield "the variance, not 1 / sqrt(variance + eps)", exact.variance
        yield "sqrt(variance + eps), not its inverse", 1 / exact.invstd
    if output == "dx":
        direct = backward(case_bounds.case.dy, exact).dz * exact.weight * exact.invstd
        mean_term = total(direct, exact.reduced_axes) / exact.count
        yield "a backward that takes the mean and variance for constants", direct
        yield "a backward without the mean's term", bounds["dx"].exact + mean_term
        yield "a backward without the variance's term", direct - mean_term
    if output in ("dweight", "dbias"):
        other = "dbias" if output == "dweight" else "dweight"
        if other in bounds:
            yield f"{other}: the two are swapped", bounds[other].exact
        count = exact.y.size // exact.weight.size
        yield "the average over the channel, not the sum", bounds[output].exact / count
    if output == "dweight" and not case_bounds.case.num_groups:
        yield "the sum of dy * (x - mean), without invstd", bounds[output].exact / exact.invstd


def _other_cases(case_bounds: CaseBounds, output: str) -> Iterator[tuple[str, Case]]:
    case, exact = case_bounds.case, case_bounds.exact
    eps = case.options["eps"]
    momentum = share_of_the_batch(case.options["momentum"], case.num_batches_tracked)

    def given(**options: Any) -> Case:
        return replace(case, options=case.options | options)

    if output in RUNNING_STATE and not exact.training:
        yield "an update in inference", given(training=True)
        return
    if output in RUNNING_STATE:
        other = 1 - case.options["running_ddof"]
        yield DIVISORS[other], given(running_ddof=other)
        yield "a momentum that weights the old value, as ONNX's does", given(momentum=1 - momentum)
        for fixed in COMMON_MOMENTA:
            yield f"a momentum of {fixed}, whatever is passed", given(momentum=fixed)
        return
    if exact.training:
        yield DIVISORS[1 - exact.ddof], given(ddof=1 - exact.ddof)
        if exact.ddof and output == "dx":
            darknets = "Darknet's backward, which divides by n throughout (backward_ddof=0)"
            yield darknets, replace(case, backward_ddof=0)
    else:
        yield "the batch's statistics, not the running ones", given(training=True)
        squared = replace(case, running_var=exact.variance**2)
        yield "var taken for a standard deviation", squared
    yield "eps outside the root", given(eps=2 * eps * np.sqrt(exact.variance) + eps**2)
    yield "no eps at all", given(eps=0.0)
    for fixed in COMMON_EPS:
        yield f"an eps of {fixed}, whatever is passed", given(eps=fixed)
    if case.options["activation"]:
        yield "no activation", given(activation=None)
    yield "a weight of 1", replace(case, weight=None)
    yield "a bias of 0", replace(case, bias=None)
