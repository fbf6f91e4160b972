"""Batches split over ranks, and the check that the ranks' results make up the whole batch's."""

from dataclasses import replace

import numpy as np

from nbnorm.testing.arrays.transfer import channels_last
from nbnorm.testing.oracle.cases import Case

from . import DTYPES, normal, varied, worst_shares


def hard_cases():
    """Each has 8 samples."""
    shape = 8, 5, 6, 3
    constants = np.float32([100, -3.3, 1e10, 0, 12345.678])[:, None, None]
    outlier, spoilt = normal(shape), normal(shape)
    outlier[0, :, 0, 0], spoilt[7, 1, 2, 2] = 1e4, np.nan
    inputs = {dtype: varied(shape, dtype) for dtype in DTYPES} | {
        "channels-last": channels_last(varied(shape)),
        "matrix": varied((8, 37)),
        "planes": varied((8, 2, 24, 24)),
        "offset 1e4": normal(shape) + 1e4,
        "offset 1e6": normal(shape) + 1e6,
        "drifting": normal(shape) + 1e6 + np.arange(8, dtype="float32")[:, None, None, None],
        "constant": np.broadcast_to(constants, shape).copy(),
        "outlier": outlier,
        "NaN": spoilt,
    }
    cases = {name: Case.around(x) for name, x in inputs.items()}
    cases["no affine"] = replace(cases["float32"], weight=None, bias=None)
    cases["no tracking"] = replace(cases["float32"], running_mean=None, running_var=None)
    return cases


def share(array, sizes, rank):
    return array[sum(sizes[:rank]) :][: sizes[rank]]


def assert_make_up_the_whole(case, ranks):
    """`ranks` has each rank's results, by the names that `Case.bars` uses."""
    whole = {}
    for name in ranks[0]:
        parts = [results[name] for results in ranks]
        if name in ("y", "dx"):
            whole[name] = np.concatenate(parts)
        elif name in ("dweight", "dbias"):
            whole[name] = sum(parts)
        else:
            assert len({part.tobytes() for part in parts}) == 1, f"the ranks' {name} differ"
            whole[name] = parts[0]
    bounds = {name: bound for name, bound in case.bars().items() if name not in ("mean", "invstd")}
    shares = worst_shares(bounds, whole)
    assert max(shares.values()) <= 1, shares
