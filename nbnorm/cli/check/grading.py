"""Grades a layer's results a few channels at a time, so that float64 never holds the whole."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.threads.pool import thread_count
from ...testing.findings import worst_share
from ...testing.oracle.bounds import CaseBounds, Tolerance
from ...testing.oracle.cases import Case, Results, channels_of

TENSORS: tuple[str, ...] = ("y", "dx")
BLOCK = 2**17  # elements: enough that NumPy, which lets other threads run, outweighs Python
BLOCKS_PER_THREAD = 8  # so that at most this share of the channels is in float64 at once


class Grade(NamedTuple):
    shares: dict[str, float]  # of the strict tolerance, by result
    errors: dict[str, float]  # the largest of y and of dx
    off: list[str]  # the results that are past the tolerance asked for
    ill_conditioned: bool


def grade(case: Case, results: Results, tolerance: Tolerance = "strict") -> Grade:
    channels, size = case.x.shape[1], case.group_size
    step = size * max(BLOCK * channels // (size * case.x.size), 1)
    parts = [slice(start, start + step) for start in range(0, channels, step)]

    def of_a_block(part: slice) -> Grade:
        return _grade(CaseBounds(case.channels(part)), channels_of(results, part, size), tolerance)

    threads = min(max(len(parts) // BLOCKS_PER_THREAD, 1), thread_count())
    with ThreadPoolExecutor(threads) as pool:
        shares, errors, off, vague = zip(*pool.map(of_a_block, parts), strict=True)
    past = [name for name in shares[0] if any(name in names for names in off)]
    return Grade(_largest(shares), _largest(errors), past, any(vague))


def _grade(case_bounds: CaseBounds, results: Results, tolerance: Tolerance) -> Grade:
    results = {name: np.ascontiguousarray(result) for name, result in results.items()}
    strict = {name: bound for name, bound in case_bounds.under("strict").items() if name in results}
    shares = {name: worst_share(bound, results[name]) for name, bound in strict.items()}
    errors = {n: strict[n].largest_error(results[n]) for n in TENSORS if n in strict}
    inexact = [name for name, share in shares.items() if share > 1]
    off = [n for n in inexact if worst_share(case_bounds.under(tolerance)[n], results[n]) > 1]
    return Grade(
        shares, errors, off, case_bounds.is_ill_conditioned(tolerance if inexact else "strict")
    )


def _largest(figures: tuple[dict[str, float], ...]) -> dict[str, float]:
    return {name: float(np.max([each[name] for each in figures])) for name in figures[0]}
