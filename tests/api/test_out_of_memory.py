"""Whichever allocation of a call fails, the caller's arrays are untouched and it can try again."""

from functools import partial

import numpy as np
import pytest

import nbnorm
from nbnorm import darknet
from nbnorm.backends.darknet import DarknetBackend
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device
from nbnorm.testing.oracle.cases import Case

from ..support import assert_same_bits, forget_plans, unaligned, varied
from ..support.allocations import Attempt, assert_survives, snapshot
from ..support.sync_cases import joint_forward

SHAPE = (64, 4, 20, 20)  # on a GPU, several blocks share a channel
GPU, CUDNN = pytest.mark.gpu, pytest.mark.cudnn
BACKENDS = [
    pytest.param("cpu", id="cpu"),
    pytest.param(DarknetBackend(on_host=True), id="steps on the host"),
    pytest.param("cuda", marks=GPU, id="cuda"),
    pytest.param(DarknetBackend(on_host=False), marks=GPU, id="steps"),
    pytest.param(nbnorm.cudnn.Backend("spatial"), marks=CUDNN, id="cudnn"),
]


def device_of(backend):
    return "cpu" if backend == "cpu" or getattr(backend, "on_host", False) else "cuda"


def put(device, host):
    return host.copy("K") if device == "cpu" else to_device(host)


def forward(backend, x, in_place=False, tracked="float32", counter_on=None, residual=False, **more):
    case, device = Case.around(x, residual=residual), device_of(backend)
    x, weight, bias = (put(device, array) for array in (case.x, case.weight, case.bias))
    state = {
        "running_mean": put(device, case.running_mean.astype(tracked)),
        "running_var": put(device, case.running_var.astype(tracked)),
        "num_batches_tracked": put(counter_on or device, np.array([3])),
        **({"out": x} if in_place else {}),
    }
    more |= {"residual": put(device, case.residual)} if residual else {}
    call = partial(nbnorm.batch_norm, x, weight, bias, **state, **more, backend=backend)
    return Attempt(lambda: call()[:1], state.values)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"momentum": None, "counter_on": "cpu"},
        {"in_place": True, "tracked": "float64"},
        {"in_place": True, "training": False},
    ],
    ids=["plain", "cumulative", "host counter", "in place", "inference"],
)
def test_a_forward(backend, options):
    assert_survives(device_of(backend), partial(forward, backend, varied(SHAPE), **options))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arrange", [np.asarray, unaligned])
def test_a_fused_forward(device, layout, arrange):
    x = arrange(LAYOUTS[layout](varied(SHAPE)))
    assert_survives(device, partial(forward, device, x, True, residual=True, activation="relu"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_instance_norm_in_place(device, layout):
    def prepare():
        x = put(device, LAYOUTS[layout](varied((2, SHAPE[1], 128, 128))))
        mean, var = (put(device, np.ones(SHAPE[1], np.float32)) for _ in range(2))
        call = partial(nbnorm.instance_norm, x, running_mean=mean, running_var=var, out=x)
        return Attempt(lambda: [call()[1].mean], lambda: (x, mean, var))

    assert_survives(device, prepare)


@CUDNN
def test_a_forward_in_cudnns_persistent_mode():
    def alike(first, second):  # its bits vary
        for name in first:
            np.testing.assert_allclose(first[name], second[name], rtol=1e-4, atol=1e-4)

    x = LAYOUTS["nhwc"](varied(SHAPE))
    assert_survives("cuda", partial(forward, "cudnn", x, momentum=None), alike)


def test_a_forward_whose_arguments_are_copied(device):
    def prepare():
        x, table = put(device, varied(SHAPE)), put(device, np.ones((SHAPE[1], 2), np.float32))
        state = {"running_mean": table[:, 0], "running_var": table[:, 1], "out": x[::2]}
        return Attempt(lambda: nbnorm.batch_norm(x[::2], **state)[:1], lambda: (x, table))

    assert_survives(device, prepare)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backward_in_place(backend):
    case, device = Case.around(varied(SHAPE)), device_of(backend)

    def prepare():
        x, dy, weight, bias = (put(device, a) for a in (case.x, case.dy, case.weight, case.bias))
        _, saved = nbnorm.batch_norm(x, weight, bias, backend=backend)
        return Attempt(
            lambda: [nbnorm.batch_norm_backward(dy, saved, out=dy).dweight], lambda: [dy]
        )

    assert_survives(device, prepare)


def test_the_layer(device):
    def prepare():
        layer, x = nbnorm.BatchNorm(SHAPE[1], device=device), put(device, varied(SHAPE))
        return Attempt(lambda: layer.forward(x)[:1], lambda: layer.state_dict().values())

    assert_survives(device, prepare)


def test_a_synchronised_forward(device):
    def prepare():
        x, layer = put(device, varied(SHAPE)), nbnorm.BatchNorm(SHAPE[1], device=device)
        call = partial(joint_forward, x, **layer._state(), momentum=None)
        return Attempt(lambda: call()[:1], lambda: layer.state_dict().values())

    assert_survives(device, prepare)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_torch_layer(torch, device, momentum):
    x = torch.from_numpy(varied(SHAPE)).to(device)

    def prepare():
        layer = nbnorm.torch.BatchNorm2d(SHAPE[1], momentum=momentum).to(device)
        return Attempt(lambda: [layer(x).detach()], layer.buffers)

    assert_survives(device, prepare)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("where", "path"),
    [
        ("cpu", "steps"),
        pytest.param("cuda", "steps", marks=GPU),
        pytest.param("cuda", "cudnn", marks=CUDNN),
    ],
)
def test_darknets_layer(where, path, direction):
    def prepare():
        layer = darknet.BatchNormLayer(SHAPE[1], device=where, path=path)
        layer.forward(put(where, varied(SHAPE)))
        given = put(where, varied(SHAPE, seed=2))
        return Attempt(
            lambda: [getattr(layer, direction)(given)],
            lambda: [getattr(layer, name) for name in (*darknet.BUFFERS, "x")],
        )

    assert_survives(where, prepare)


@GPU
@pytest.mark.parametrize("replayed", [False, True])
def test_a_real_pool_that_has_room_for_y_alone(cupy, replayed):
    x = varied(SHAPE)
    call, state = forward("cuda", x)
    expected = snapshot([*call(), *state()])
    (call, state), pool = forward("cuda", x), cupy.cuda.MemoryPool()
    before = snapshot(state())
    if not replayed:
        forget_plans()
    pool.set_limit(size=x.nbytes)
    with cupy.cuda.using_allocator(pool.malloc):
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            call()
        assert_same_bits(snapshot(state()), before)
        pool.set_limit(size=2 * x.nbytes + 2**20)
        assert_same_bits(snapshot([*call(), *state()]), expected)
