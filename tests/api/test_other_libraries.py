"""Another library's array keeps that library's rules."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import nbnorm
from nbnorm.kernels.tensor import dlpack

from ..support import varied

GPU, CUDNN = pytest.mark.gpu, pytest.mark.cudnn
SHAPE = (16, 4, 8, 8)
LONG_WAIT = 400_000_000  # clock cycles


@pytest.fixture
def make(torch, device):
    return lambda shape=SHAPE, seed=1: torch.from_numpy(varied(shape, seed=seed)).to(device)


def channel_values(x):
    return x.new_ones(x.shape[1])


WRITES = {
    "in place": lambda t: nbnorm.batch_norm(t, out=t),
    "out": lambda t: nbnorm.batch_norm(t.clone(), out=t),
    "a view": lambda t: nbnorm.batch_norm(t[::2], out=t[::2]),
    "dx": lambda t: nbnorm.batch_norm_backward(t, nbnorm.batch_norm(t.clone())[1], out=t),
    "add_bias": lambda t: nbnorm.kernels.add_bias(t, channel_values(t)),
    "fast_mean": lambda t: nbnorm.kernels.fast_mean(t.clone(), out=t[0, 0, 0, :4]),
    "backward_bias": lambda t: nbnorm.kernels.backward_bias(t[0, 0, 0, :4], t.clone()),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write(make, write):
    for _ in range(3):  # repeated calls too
        target = make()
        loss = (target * make().requires_grad_()).sum()
        WRITES[write](target)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("write", WRITES)
def test_an_inference_tensor_is_written_only_in_inference_mode(torch, make, write):
    with torch.inference_mode():
        target = make()
        WRITES[write](target)
    before = target.clone()
    with pytest.raises(ValueError, match="inference tensor outside inference mode"):
        WRITES[write](target)
    assert torch.equal(target, before)


@pytest.mark.parametrize("training", [True, False])
def test_versions_are_those_that_torchs_layer_leaves(torch, make, device, training):
    x, stock = make(), torch.nn.BatchNorm2d(4, device=device).train(training)
    ours = dict(torch.nn.BatchNorm2d(4, device=device).named_buffers())
    for _ in range(3):
        before = {name: (ours[name]._version, b._version) for name, b in stock.named_buffers()}
        stock(x)
        nbnorm.batch_norm(x, **ours, training=training)
        for name, buffer in stock.named_buffers():
            assert ours[name]._version - before[name][0] == buffer._version - before[name][1]
    assert x._version == 0


def test_a_refused_call_bumps_no_version(make):
    x = make()
    with pytest.raises(ValueError, match="eps"):
        nbnorm.batch_norm(x, out=x, eps=-1)
    assert x._version == 0


def offload_and_reload(x):
    values, storage = x.clone(), x.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0)
    others = [values.new_full((nbytes // 4,), 7) for _ in range(8)]
    storage.resize_(nbytes)
    x.copy_(values)
    return others


MOVES = {
    "data": lambda x: setattr(x, "data", x * 0),
    "set_": lambda x: x.set_(),
    "share_memory_": lambda x: x.share_memory_(),
    "grown": lambda x: x.untyped_storage().resize_(8 * x.untyped_storage().nbytes()),
    "reloaded": offload_and_reload,
}


@pytest.mark.parametrize("move", MOVES)
def test_saved_keeps_and_follows_xs_storage(torch, make, move):
    x, dy = make((17, *SHAPE[1:])).clone()[1:], make(seed=2)
    x = x.detach()  # it has an offset, and nothing else holds its storage
    saved = nbnorm.batch_norm(x)[1]
    expected = nbnorm.batch_norm_backward(dy, saved).dx
    _bystanders = MOVES[move](x), [dy.new_full((17, *SHAPE[1:]), 7) for _ in range(20)]
    assert torch.equal(nbnorm.batch_norm_backward(dy, saved).dx, expected)


def test_saved_follows_its_statistics_into_shared_memory(torch):
    x = torch.from_numpy(varied(SHAPE))
    saved = nbnorm.batch_norm(x)[1]
    expected, invstd = nbnorm.batch_norm_backward(x.flip(0), saved).dx, saved.invstd.clone()
    saved.mean.share_memory_()  # as sending it to another process does
    _bystanders = [torch.full((size,), 7.0) for size in range(1, 64)]
    assert torch.equal(nbnorm.batch_norm_backward(x.flip(0), saved).dx, expected)
    assert torch.equal(saved.invstd, invstd)


@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize("name", ["x", "out", "weight", "running_var", "residual"])
def test_freed_storage_is_refused(make, name, left):
    given = {key: make().clone() for key in ("x", "out", "residual")}
    given |= {key: channel_values(given["x"]) for key in ("weight", "running_mean", "running_var")}
    nbnorm.batch_norm(**given)
    given[name].untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=rf"{name} must have \d+ bytes of storage, got {left}"):
        nbnorm.batch_norm(**given)


def test_storage_freed_before_the_backward_is_refused(make):
    x = make().clone()
    y, saved = nbnorm.batch_norm(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"the forward's x must have \d+ bytes of storage"):
        nbnorm.batch_norm_backward(y, saved)
    with pytest.raises(ValueError, match="freed or offloaded"):
        nbnorm.kernels.fast_mean(x)


@CUDNN
def test_cudnns_calls_keep_torchs_rules(torch):
    x, w = torch.ones(2, 3, 4, 4, device="cuda"), torch.ones(3, 3, 1, 1, device="cuda")
    out = torch.empty_like(x)
    nbnorm.cudnn.convolution_forward(x, w, out=out)
    assert out._version == 1
    rnn, steps = nbnorm.cudnn.RNN("gru", 4, 4), x[0].clone()
    y, _, _, saved = rnn.forward(steps)
    steps.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the forward's x must have"):
        rnn.backward(y, saved)


@pytest.mark.parametrize("writable", [True, False])
def test_the_flag_of_a_dlpack_export_is_read(writable):
    array = np.ones(3)
    array.flags.writeable = writable
    export = dlpack.Export(array)
    assert np.from_dlpack(export).ctypes.data == array.ctypes.data
    assert export.writable == writable


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def read_only_dlpack(array):
    def export(**options):
        capsule = array.__dlpack__(**options)
        address = dlpack._pointer(capsule, dlpack.VERSIONED) + dlpack.FLAGS_OFFSET
        dlpack.c_uint64.from_address(address).value |= dlpack.READ_ONLY
        return capsule

    return SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


@GPU
@pytest.mark.parametrize(
    "export", [read_only_dlpack, lambda a: Interface(a, data=(a.data.ptr, True))]
)
def test_a_read_only_export_is_read_but_not_written(cupy, export):
    x = cupy.asarray(varied(SHAPE))
    assert (nbnorm.batch_norm(export(x))[0] == nbnorm.batch_norm(x, out=x.copy())[0]).all()
    with pytest.raises(ValueError, match="out must be writable"):
        nbnorm.batch_norm(x, out=export(x.copy()))
    with pytest.raises(ValueError, match="x must be writable"):
        nbnorm.kernels.add_bias(export(x), cupy.ones(4))


@GPU
def test_jaxs_arrays_are_not_written(cupy):
    x = cupy.ones(SHAPE)
    methods = {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__}
    array = type("ArrayImpl", (), {"__module__": "jaxlib._jax"})()
    vars(array).update(methods)
    with pytest.raises(ValueError, match="out must be writable"):
        nbnorm.batch_norm(array, out=array)


CALLS = {
    "batch_norm": lambda x, out: nbnorm.batch_norm(x, out=out),
    "backward": lambda x, out: nbnorm.batch_norm_backward(x, nbnorm.batch_norm(x)[1], out=out),
    "add_bias": lambda x, out: nbnorm.kernels.add_bias(out, nbnorm.kernels.fast_mean(x)),
}


@GPU
@pytest.mark.parametrize("call", CALLS)
def test_the_exporters_stream_waits_for_the_call(torch, cupy, call):
    x, stream = cupy.asarray(varied(SHAPE)), cupy.cuda.Stream(non_blocking=True)
    expected, out, seen = (cupy.zeros_like(x) for _ in range(3))
    CALLS[call](x, expected)
    cupy.copyto(seen, out)
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG_WAIT)
    CALLS[call](x, Interface(out, stream=stream.ptr))
    with stream:
        cupy.copyto(seen, out)
    torch.cuda.synchronize()
    assert (seen == expected).all()


@GPU
def test_torchs_stream_waits_for_the_exporters(torch, cupy):
    x, weight = torch.from_numpy(varied(SHAPE)).cuda(), cupy.zeros(4, "float32")
    weight.fill(0)
    expected = nbnorm.batch_norm(x, cupy.ones(4, "float32"))[0]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as producer:
        with torch.cuda.stream(torch.cuda.ExternalStream(producer.ptr)):
            torch.cuda._sleep(LONG_WAIT)
        weight.fill(1)
        late = Interface(weight)
    with torch.cuda.stream(torch.cuda.Stream()):
        y = nbnorm.batch_norm(x, late)[0]
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@GPU
@pytest.mark.parametrize("call", CALLS)
def test_a_foreign_array_lives_until_its_kernels_have_run(torch, cupy, call):
    x = cupy.asarray(varied(SHAPE))
    out, exporter = cupy.zeros_like(x), Interface(x)
    CALLS[call](x, out)
    alive = weakref.ref(exporter)
    torch.cuda._sleep(5 * LONG_WAIT)
    CALLS[call](exporter, out)
    del exporter
    CALLS[call](x, out)
    assert alive() is not None
    torch.cuda.synchronize()
    CALLS[call](x, out)
    gc.collect()
    assert alive() is None
