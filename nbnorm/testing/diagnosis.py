"""Names the known convention or slip, if any, that gives a wrong result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .cases import Case
from .findings import judged_shares
from .reference import Floats
from .rounding import Standard, Tolerance
from .tolerances import ErrorBound

COMMON_EPS = (1e-5, 2e-5, 1e-4, 1e-3, 1e-6)
COMMON_MOMENTA = (0.1, 0.01)
BETTER_BY = 10  # a convention must explain most of the error, not just nudge it under the tolerance
NOISE = 0.03  # about the share of the tolerance that honest rounding takes
DIVISORS = ("the n variance (biased)", "the n-1 variance (unbiased)")
LOOSER: dict[Tolerance, str] = {
    "two_pass": "a rounded mean or a long plain sum, which only the strict tolerance forbids",
    "one_pass": "the precision that a variance of E[x^2] - E[x]^2 loses far from 0",
}


@np.errstate(all="ignore")
def diagnose(standard: Standard, tolerance: Tolerance, output: str, result: Any) -> tuple[str, ...]:
    """The best match first, and with it any that this case cannot tell from it."""
    bound = standard.bounds(tolerance)[output]

    def distance(exact: Floats) -> float:
        return float(judged_shares(ErrorBound(exact, bound.allowed), result).max())

    distances = {name: distance(exact) for name, exact in _alternatives(standard, output)}
    near = min(1, distance(bound.exact) / BETTER_BY, NOISE + 2 * min(distances.values()))
    matches = sorted(
        (name for name in distances if distances[name] <= near), key=distances.__getitem__
    )
    for looser, cause in LOOSER.items():
        if judged_shares(standard.bounds(looser)[output], result).max() <= 1:
            return (*matches, cause)
    return tuple(matches)


def says_no_less(causes: tuple[str, ...], known: tuple[str, ...]) -> bool:
    """A loss of precision is only a guess, which a plainer case may well refute."""
    unsure = not known or known[-1] in LOOSER.values()
    return unsure or set() < set(causes) <= set(known)


def _alternatives(standard: Standard, output: str) -> Iterator[tuple[str, Floats]]:
    for name, case in _other_cases(standard, output):
        if bound := case.bars().get(output):
            yield name, bound.exact
    exact, bounds = standard.exact, standard.bounds("strict")
    if output == "dx":
        dy, gain = np.asarray(standard.case.dy, np.float64), exact.weight * exact.invstd
        mean_term = gain * bounds["dbias"].exact / exact.count
        yield "a backward that takes the mean and variance for constants", gain * dy
        yield "a backward without the mean's term", bounds["dx"].exact + mean_term
        yield "a backward without the variance's term", gain * dy - mean_term
    if output in ("dweight", "dbias"):
        other = "dbias" if output == "dweight" else "dweight"
        yield f"{other}: the two are swapped", bounds[other].exact
        yield "the average over the channel, not the sum", bounds[output].exact / exact.count
    if output == "dweight":
        yield "the sum of dy * (x - mean), without invstd", bounds[output].exact / exact.invstd


def _other_cases(standard: Standard, output: str) -> Iterator[tuple[str, Case]]:
    case, exact = standard.case, standard.exact
    eps, momentum = case.options["eps"], case.options["momentum"]

    def given(**options: Any) -> Case:
        return replace(case, options=case.options | options)

    if output.startswith("running"):
        other = 1 - case.options["running_ddof"]
        yield DIVISORS[other], given(running_ddof=other)
        yield "a momentum that weights the old value, as ONNX's does", given(momentum=1 - momentum)
        for fixed in COMMON_MOMENTA:
            yield f"a momentum of {fixed}, whatever is passed", given(momentum=fixed)
        return
    if exact.training:
        yield DIVISORS[1 - exact.ddof], given(ddof=1 - exact.ddof)
    else:
        yield "the batch's statistics, not the running ones", given(training=True)
        squared = replace(case, running_var=exact.variance**2)
        yield "var taken for a standard deviation", squared
    yield "eps outside the root", given(eps=2 * eps * np.sqrt(exact.variance) + eps**2)
    yield "no eps at all", given(eps=0.0)
    for fixed in COMMON_EPS:
        yield f"an eps of {fixed}, whatever is passed", given(eps=fixed)
    yield "a weight of 1", replace(case, weight=None)
    yield "a bias of 0", replace(case, bias=None)
