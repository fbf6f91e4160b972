"""What a plain loop may lose when it adds up these very terms: see docs/accuracy.md.

One run of such a loop would not do as the measure: it may be exact by luck, where a loop over the
same terms in other units is not.
"""

from typing import Any

import numpy as np

from ..reference import Floats, rows

STEPS = 16  # roundings besides those of the sum
SCATTER = 3  # in roundoffs, which is five standard deviations of one rounding error or more
SHORT = 64  # so few terms may all round the same way
LONG = 2**14  # in a shorter sum, even a whole crowd loses too little to hide a fault
MARGIN = 2  # over the bias that is measured, which a loop that starts at an outlier loses in full
UNITS = 2.0 ** -(np.arange(4) / 4)  # a last place's size depends on the units of the terms


@np.errstate(all="ignore")
def relative_error(terms: Floats, axes: tuple[int, ...], size: Floats, roundoff: float) -> Floats:
    """Of each sum over `axes`, as a share of `size`, which is about its largest partial sum."""
    count = terms.size // size.size
    roundings = np.full(size.shape, count / 2)  # were every addition to err the same way
    if count > SHORT:
        ordered = np.sort(rows(np.where(terms == 0, np.nan, terms), axes))  # 0 is added exactly
        # Partial sums average half of the whole, and more if the loop starts at its largest term.
        roundings *= 1 + np.fmin(np.abs(terms).max(axes).reshape(size.shape) / size, 1)
        # Terms within a last place of the sum of each other may all round the same way.
        last_place = 2 * roundoff * size.reshape(-1, 1)
        crowd = 1 + _places_in_runs(np.floor(ordered / last_place)).max(axis=1)
        if count > LONG:
            biases = [_bias(row, *each) for row, each in zip(ordered, last_place, strict=True)]
            crowd = np.fmin(crowd, biases)
        # The others err at random, but equal terms alike: 1 + 3 + 5 + ... squares a run's length.
        scatter = np.sqrt(count + 2 * _places_in_runs(ordered).sum(axis=1))
        roundings = np.minimum(roundings, (crowd + SCATTER * scatter).reshape(size.shape))
    return roundoff * (STEPS + roundings)


def _bias(terms: Floats, last_place: float) -> float:
    """In roundoffs. Where the terms' density is smooth, as many round up as down."""
    places = terms[np.isfinite(terms)] / last_place
    measured = max(abs(np.sum(np.rint(places / unit) * unit - places)) for unit in UNITS)
    # Away from 0, a peak may have fallen on a multiple of the last place by luck.
    bins, counts = np.unique(np.floor(places), return_counts=True)
    beside = np.diff(bins) == 1
    neighbours = np.r_[0, counts[:-1] * beside] + np.r_[counts[1:] * beside, 0]
    peaks = (2 * counts - neighbours)[(bins != 0) & (bins != -1)]
    return float(2 * MARGIN * measured + peaks.max(initial=0))


def _places_in_runs(ordered: Floats) -> Any:
    """For each element but the first of a row, how many before it are equal to it."""
    places = np.arange(1, ordered.shape[1])
    starts = places * (ordered[:, 1:] != ordered[:, :-1])
    return places - np.maximum.accumulate(starts, axis=1)
