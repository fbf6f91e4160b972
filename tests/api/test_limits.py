"""A size past a stated limit is refused before anything is allocated or copied.

The tensors are broadcast views of a few bytes.
"""

from contextlib import contextmanager

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import CudnnBackend
from nbnorm.kernels import checks
from nbnorm.kernels.dtypes import FLOAT16
from nbnorm.kernels.gpu.plan import plan_pass, plan_persistent
from nbnorm.kernels.gpu.policy import AUTOMATIC, ProblemShape
from nbnorm.kernels.tensor.array import Array
from nbnorm.kernels.tensor.layout import row_major

from ..simulator import Simulator
from ..support.allocations import before_each_allocation
from ..support.cards import H100
from ..support.plans import PASS_NAMES
from ..support.sync_cases import joint_forward

LONG_CHANNELS = (2**20, 2, 2**14)


class CudnnOnHost(CudnnBackend):
    """A refusal for size needs neither the library nor a device."""

    on_host = True


@contextmanager
def refused_at_once(device, limit):
    def fail(nbytes):
        pytest.fail(f"{nbytes} bytes were asked for first")

    with before_each_allocation(device, fail), pytest.raises(nbnorm.BackendError, match=limit):
        yield


def broadcast(device, shape, dtype="float16"):
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    return xp.broadcast_to(xp.zeros(1, dtype), shape)


def backends(device):
    if device == "cpu":
        return {"cuda": Simulator(), "cudnn": CudnnOnHost()}
    return {"cuda": "cuda", "cudnn": "cudnn"}


@pytest.mark.parametrize(
    ("names", "shape", "training", "limit"),
    [
        (["cuda"], LONG_CHANNELS, True, r"fewer than \d+ vectors in a channel"),
        (["cuda"], (1, 2, 2**34), False, r"fewer than \d+ vectors in a channel"),
        (["cuda"], (2, 2**31), True, r"fewer than \d+ channels"),
        (["cuda"], (2, 2**31, 64), False, r"fewer than \d+ channels"),
        (["cuda"], (16, 2**27, 16), True, r"fewer than \d+ elements in a sample"),
        (["cudnn"], (2**10, 2, 2**20), True, "at most 2147483647 elements"),
        (["cudnn"], (131071, 8), True, "at most 131070"),
        (["cudnn"], (262137, 8), False, "at most 262136"),
        (["cudnn"], (65536, 8, 2), False, "at most 65535"),
        (["cudnn", "cuda"], LONG_CHANNELS, True, r"elements.*\n.*vectors in a channel"),
    ],
)
def test_a_forward(device, names, shape, training, limit):
    x, choice = broadcast(device, shape), tuple(backends(device)[name] for name in names)
    running = None if training else broadcast(device, shape[1:2])
    with refused_at_once(device, limit):
        nbnorm.batch_norm(
            x, running_mean=running, running_var=running, training=training, backend=choice
        )


@pytest.mark.parametrize("name", ["cuda", "cudnn"])
def test_a_backward(name):
    x = broadcast("cpu", LONG_CHANNELS)
    saved = nbnorm.Saved.from_statistics(x, None, np.zeros(2), np.ones(2))
    with refused_at_once("cpu", "takes (fewer than|at most)"):
        nbnorm.batch_norm_backward(x, saved, backend=backends("cpu")[name])


@pytest.mark.gpu
def test_the_layers_and_the_step_kernels(torch):
    x, per_channel = broadcast("cuda", LONG_CHANNELS), broadcast("cuda", (2,), "float32")
    tensor = torch.zeros(1, dtype=torch.float16, device="cuda").expand(LONG_CHANNELS)
    for call, given in [
        (nbnorm.BatchNorm(2, device="cuda").forward, x),
        (nbnorm.darknet.BatchNormLayer(2, device="cuda").forward, x),
        (nbnorm.torch.BatchNorm1d(2).cuda(), tensor),
        (nbnorm.kernels.fast_mean, x),
        (lambda x: nbnorm.kernels.fast_variance_delta(x, x, per_channel, per_channel), x),
        (lambda x: joint_forward(x, None, None), x),
    ]:
        with refused_at_once("cuda", "vectors in a channel"):
            call(given)


@pytest.mark.cudnn
def test_a_convolution():
    x, w = broadcast("cuda", (2**11, 1, 2**10, 2**10)), broadcast("cuda", (1, 1, 1, 1))
    with refused_at_once("cuda", "elements"):
        nbnorm.cudnn.convolution_forward(x, w)


def layout(shape):
    return checks.tensor(Array(None, "cupy", 0, row_major(shape, FLOAT16), 0), 1)[1]


def test_only_an_unaligned_channel_is_limited_in_elements():
    aligned, unaligned = (ProblemShape(2**11, 2, 2**20, FLOAT16, flag) for flag in (True, False))
    assert plan_pass("moments", aligned, H100, AUTOMATIC).variant.access == "vector"
    with pytest.raises(nbnorm.BackendError, match="vectors in a channel"):
        plan_pass("moments", unaligned, H100, AUTOMATIC)


def test_cudnn_admits_its_tallest_batches():
    for shape, training in [((131070, 8), True), ((262136, 8), False), ((65535, 8, 2), False)]:
        assert CudnnBackend().admit(layout(shape), training) is None
    assert CudnnBackend().admit(layout((131071, 8)), True, fused=True) is None


@pytest.mark.parametrize("channels", [2**28 + 1, 2**30 + 1])
def test_an_odd_count_of_channels_below_the_limit_has_a_plan(channels):
    shape = ProblemShape(8, channels, 1, FLOAT16, True)
    assert plan_persistent("forward", shape, H100, AUTOMATIC) is None
    assert {plan_pass(name, shape, H100, AUTOMATIC).variant.access for name in PASS_NAMES} == {
        "scalar"
    }
