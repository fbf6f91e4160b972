"""Batch norms for the fuzzer to judge: ours, an honest one in float32 NumPy, and many broken."""

import os
import signal
import threading

import numpy as np

import nbnorm


def others(x):
    return (0, *range(2, x.ndim))


def count(x):
    return x.size // x.shape[1]


def along(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def widen(x):
    return x.astype(np.promote_types(x.dtype, np.float32))


def moments(x):
    mean = widen(x).mean(others(x))
    return mean, np.square(x - along(mean, x)).mean(others(x))


def inference(x, weight, bias, mean, var, eps):
    scale = weight / np.sqrt(var + eps)
    return ((x - along(mean, x)) * along(scale, x) + along(bias, x)).astype(x.dtype)


def forward(x, weight, bias, eps):
    return inference(x, weight, bias, *moments(x), eps)


def backward(dy, x, weight, eps, variance_term=1):
    (mean, var), dy = moments(x), widen(dy)
    invstd = 1 / np.sqrt(var + eps)
    normalized = (x - along(mean, x)) * along(invstd, x)
    dweight, dbias = (dy * normalized).sum(others(x)), dy.sum(others(x))
    dx = dy - (along(dbias, x) + variance_term * normalized * along(dweight, x)) / count(x)
    return (dx * along(weight * invstd, x)).astype(x.dtype), dweight, dbias


def update(x, mean, var, momentum, ddof=1):
    batch_mean, batch_var = moments(x)
    mean[...] = (1 - momentum) * mean + momentum * batch_mean
    var[...] = (1 - momentum) * var + momentum * batch_var * (count(x) / (count(x) - ddof))
    return mean, var


HONEST = {"forward": forward, "backward": backward, "inference": inference, "update": update}

# Arithmetic


def unbiased_variance(x, weight, bias, eps):
    mean, var = moments(x)
    return inference(x, weight, bias, mean, var * (count(x) / (count(x) - 1)), eps)


def eps_outside_the_root(x, weight, bias, eps):
    mean, var = moments(x)
    return inference(x, weight, bias, mean, np.square(np.sqrt(var) + eps), 0)


def fixed_eps(x, weight, bias, eps):
    return forward(x, weight, bias, 1e-5)


def eps_of_at_least_1e_5(x, weight, bias, eps):
    return forward(x, weight, bias, max(eps, 1e-5))


def no_variance_term(dy, x, weight, eps):
    return backward(dy, x, weight, eps, variance_term=0)


def swapped_gradients(dy, x, weight, eps):
    dx, dweight, dbias = backward(dy, x, weight, eps)
    return dx, dbias, dweight


def divides_by_the_weight(dy, x, weight, eps):
    """It recovers x-hat from y, as a layer that works in place does."""
    dx, dweight, dbias = backward(dy, x, weight, eps)
    with np.errstate(invalid="ignore"):
        return dx, dweight * weight / weight, dbias


def weight_without_its_sign(dy, x, weight, eps):
    return backward(dy, x, abs(weight), eps)


def no_dx_where_dy_is_zero(dy, x, weight, eps):
    dx, dweight, dbias = backward(dy, x, weight, eps)
    return np.where(dy == 0, 0, dx), dweight, dbias


def zero_variance_taken_for_absent(x, weight, bias, mean, var, eps):
    return inference(x, weight, bias, mean, np.where(var == 0, 1, var), eps)


def swallows_nan(x, weight, bias, eps):
    return forward(np.where(np.isfinite(x), x, 0), weight, bias, eps)


def biased_running_variance(x, mean, var, momentum):
    return update(x, mean, var, momentum, ddof=0)


def momentum_of_the_old(x, mean, var, momentum):
    return update(x, mean, var, 1 - momentum)


def inference_by_the_batch(x, weight, bias, mean, var, eps):
    return forward(x, weight, bias, eps)


# Indexing


def channels_wrap_at_256(x, weight, bias, eps):
    return forward(x, weight[np.arange(len(weight)) % 256], bias, eps)


def ragged_tail_unwritten(x, weight, bias, eps):
    y = forward(x, weight, bias, eps)
    if y.size > 64:
        y.flat[y.size // 4 * 4 :] = 0
    return y


def square_planes_only(x, weight, bias, eps):
    y = forward(x, weight, bias, eps)
    return y.swapaxes(2, 3).reshape(y.shape) if x.ndim > 3 and x.shape[2] != x.shape[3] else y


def writes_past_the_end(x, weight, bias, eps):
    if len(bias) % 4:
        np.lib.stride_tricks.as_strided(bias, (len(bias) + 1,))[-1] = 0
    return forward(x, weight, bias, eps)


def reads_past_the_end(x, weight, bias, eps):
    padded = np.lib.stride_tricks.as_strided(bias, (len(bias) + 1,))
    return forward(x, weight, bias + 0 * padded[1:], eps)


def overwrites_dy(dy, x, weight, eps):
    dy[...], dweight, dbias = backward(dy, x, weight, eps)
    return dy, dweight, dbias


# Size


def rows(x):
    return np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])


def statistics_of_the_first_16384(x, weight, bias, eps):
    return inference(x, weight, bias, *moments(rows(x)[:16384]), eps)


def nan_on_a_large_layer(x, weight, bias, eps):
    return forward(x, weight, bias * (np.nan if count(x) > 400_000 else 1), eps)


def doubled_variance_on_a_large_layer(x, weight, bias, eps):
    mean, var = moments(x)
    return inference(x, weight, bias, mean, var * (2 if count(x) > 1_600_000 else 1), eps)


def partials_merged_without_their_means(x, weight, bias, eps):
    blocks = np.split(rows(x), range(1024, count(x), 1024))
    var = sum(moments(block)[1] * len(block) for block in blocks) / count(x)
    return inference(x, weight, bias, moments(x)[0], var, eps)


def merge_overflows_int32(x, weight, bias, eps):
    """Chan's merge of two halves multiplies their counts."""
    (a, b), (mean, var) = np.array_split(rows(x), 2), moments(x)
    between = np.square(moments(a)[0] - moments(b)[0]) / count(x) ** 2
    wrapped = (len(a) * len(b) + 2**31) % 2**32 - 2**31
    return inference(x, weight, bias, mean, var + between * (wrapped - len(a) * len(b)), eps)


def tail_of_a_long_plane_unwritten(x, weight, bias, eps):
    y = forward(x, weight, bias, eps).reshape(*x.shape[:2], -1)
    if min(y.shape[:2]) > 1 and y.shape[2] > 1024:
        y[..., y.shape[2] // 4 * 4 :] = 0
    return y.reshape(x.shape)


def a_grid_row_for_each_sample(x, weight, bias, eps):
    y = forward(x, weight, bias, eps)
    y[65535 if x.ndim > 2 else len(x) :] = 0
    return y


def dbias_drops_a_partial_warp(dy, x, weight, eps):
    kept = count(x) // 32 * 32 if count(x) > 1024 else count(x)
    return *backward(dy, x, weight, eps)[:2], rows(dy)[:kept].sum(0)


# State


KEPT = {}


def statistics_kept_by_address(x, weight, bias, eps):
    if KEPT.get("x") is not x:
        KEPT.update(x=x, moments=moments(x))
    return inference(x, weight, bias, *KEPT["moments"], eps)


def sum_never_cleared(dy, x, weight, eps):
    dx, dweight, dbias = backward(dy, x, weight, eps)
    KEPT.update(dy=dy, dbias=dbias + (KEPT["dbias"] if KEPT.get("dy") is dy else 0))
    return dx, dweight, KEPT["dbias"]


# Precision


def mean_of_squares(x, weight, bias, eps):
    mean = x.mean(others(x))
    var = np.maximum(np.square(x).mean(others(x)) - mean * mean, 0)
    return inference(x, weight, bias, mean, var, eps)


def rough_inverse_root(x, weight, bias, eps):
    mean, var = moments(x)
    mantissa, exponent = np.frexp(1 / np.sqrt(var + eps))
    invstd = np.ldexp(np.round(mantissa * 2**12) / 2**12, exponent)
    return inference(x, weight * invstd, bias, mean, 1, 0)


def half_precision_result(x, weight, bias, eps):
    return forward(x, weight, bias, eps).astype(np.float16)


# Worse than wrong


def raises(x, weight, bias, eps):
    if x.shape[0] > 4:
        raise IndexError("only four samples fit")
    return forward(x, weight, bias, eps)


def refuses(x, weight, bias, eps):
    raise NotImplementedError("not yet")


def exits(x, weight, bias, eps):
    raise SystemExit(0)


def killed(dy, x, weight, eps):
    if x.shape[0] > 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return backward(dy, x, weight, eps)


def hangs(x, weight, bias, eps):
    threading.Event().wait()


def chatters(x, weight, bias, eps):
    print("from Python")
    os.write(1, b"from C\n")
    return forward(x, weight, bias, eps)


def nbnorm_forward(x, weight, bias, eps):
    return nbnorm.batch_norm(x, weight, bias, eps=eps)[0]


def nbnorm_backward(dy, x, weight, eps):
    grads = nbnorm.batch_norm_backward(dy, nbnorm.batch_norm(x, weight, weight, eps=eps)[1])
    return grads.dx, grads.dweight, grads.dbias
