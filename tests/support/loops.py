"""Honest float32 batch norms whose sums are plain loops: the least exact that must pass."""

import numpy as np
from numba import njit

from .candidates import along, count, inference, rows, widen


def serial(terms):
    return np.cumsum(terms, axis=0, dtype=terms.dtype)[-1]


def backwards(terms):
    return serial(terms[::-1])


def scaled(terms):
    """Each term is divided by the count before it is added."""
    return serial(terms / len(terms)) * len(terms)


def two_threads(terms):
    return serial(terms[: len(terms) // 2]) + serial(terms[len(terms) // 2 :])


def three_lanes(terms):
    return sum(serial(terms[lane::3]) for lane in range(min(3, len(terms))))


def two_pass(add):
    def moments(x):
        mean = add(x) / len(x)
        return mean, add(np.square(x - mean)) / len(x)

    return moments


def one_pass(add):
    def moments(x):
        mean = add(x) / len(x)
        return mean, add(np.square(x)) / len(x) - mean * mean

    return moments


@njit
def _chan(means, squares, counts):
    mean, m2, n = means[0].copy(), squares[0].copy(), counts[0]
    for block in range(1, len(means)):
        share = counts[block] / (n + counts[block])
        for c in range(len(mean)):
            delta = means[block, c] - mean[c]
            mean[c] += delta * share
            m2[c] += squares[block, c] + delta * delta * n * share
        n += counts[block]
    return mean, m2 / n


def welford(x):
    return _chan(np.ascontiguousarray(x), np.zeros(x.shape, x.dtype), np.ones(len(x), x.dtype))


def merged_blocks(x):
    """Chan's merge of up to 16 blocks."""
    blocks = np.array_split(x, min(16, len(x)))
    means, variances = map(np.array, zip(*map(two_pass(serial), blocks), strict=True))
    counts = np.array([len(block) for block in blocks], x.dtype)
    return _chan(means, variances * counts[:, None], counts)


def functions(moments, add=serial):
    def forward(x, weight, bias, eps):
        return inference(x, weight, bias, *moments(rows(widen(x))), eps)

    def backward(dy, x, weight, eps):
        (mean, var), dy = moments(rows(widen(x))), widen(dy)
        invstd = 1 / np.sqrt(var + eps)
        normalized = (x - along(mean, x)) * along(invstd, x)
        dweight, dbias = add(rows(dy * normalized)), add(rows(dy))
        dx = dy - (along(dbias, x) + normalized * along(dweight, x)) / count(x)
        return (dx * along(weight * invstd, x)).astype(x.dtype), dweight, dbias

    def update(x, mean, var, momentum):
        new_mean, new_var = moments(rows(widen(x)))
        new_var = new_var * (count(x) / (count(x) - 1))
        return (1 - momentum) * mean + momentum * new_mean, (
            1 - momentum
        ) * var + momentum * new_var

    return {"forward": forward, "backward": backward, "update": update}


ADDS = (serial, backwards, scaled, two_threads, three_lanes)
LOOPS = {  # their functions, and the tolerance that fits them
    **{add.__name__: (functions(two_pass(add), add), "two_pass") for add in ADDS},
    "welford": (functions(welford), "two_pass"),
    "merged_blocks": (functions(merged_blocks), "two_pass"),
    "one_pass": (functions(one_pass(serial)), "one_pass"),
    "one_pass_scaled": (functions(one_pass(scaled), scaled), "one_pass"),
}
