"""Batches split over ranks, and the check that the ranks' results make up the whole batch's."""

from dataclasses import replace

import numpy as np

from nbnorm.backends.sync import TOTALS, SyncBackend
from nbnorm.calls import run_backward, run_forward, run_moments
from nbnorm.spec import NormSpec, Operands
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
    for name in "float32", "channels-last":
        cases[f"{name}, SiLU"] = Case.around(inputs[name], activation="silu")
        cases[f"{name}, add and ReLU"] = Case.around(inputs[name], residual=True, activation="relu")
    return cases


def with_a_twin(own):
    """The gather of a rank beside which another has the same data."""
    return own[[*range(len(own))] * 2]


def joint_forward(*arrays, gather=with_a_twin, momentum=0.1, eps=1e-5, activation=None, **more):
    spec, operands = NormSpec("batch", True, momentum, eps, activation), Operands(*arrays, **more)
    own, _ = run_moments(spec, operands, SyncBackend())
    y, saved, _ = run_forward(spec, operands._replace(totals=gather(own)), SyncBackend())
    return y, saved


def joint_backward(dy, saved, gather=with_a_twin):
    """The gradients that there are, by name."""
    first, _ = run_backward(dy, saved, None, None)
    second, _ = run_backward(dy, saved, None, None, gather(first[TOTALS]))
    found = second | {name: first[name] for name in ("dweight", "dbias")}
    return {name: array for name, array in found.items() if array is not None and name != TOTALS}


def share(array, sizes, rank):
    return array[sum(sizes[:rank]) :][: sizes[rank]]


def assert_make_up_the_whole(case, ranks):
    """`ranks` has each rank's results, by the names that `Case.bars` uses."""
    whole = {}
    for name in ranks[0]:
        parts = [results[name] for results in ranks]
        if name in ("y", "dx", "dresidual"):
            whole[name] = np.concatenate(parts)
        elif name in ("dweight", "dbias"):
            whole[name] = sum(parts)
        else:
            assert len({part.tobytes() for part in parts}) == 1, f"the ranks' {name} differ"
            whole[name] = parts[0]
    bounds = {name: bound for name, bound in case.bars().items() if name not in ("mean", "invstd")}
    shares = worst_shares(bounds, whole)
    assert max(shares.values()) <= 1, shares
