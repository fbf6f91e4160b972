"""CUDA contexts other than the primary one, and streams that have only part of the GPU."""

from contextlib import contextmanager

import numpy as np
import pytest

import nbnorm
from nbnorm.kernels.tensor.array import cupy_stream
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import forget_plans, python, varied

pytestmark = pytest.mark.gpu

SHAPE = (128, 8, 112, 112)  # a channel needs more than 16 multiprocessors


def checked(results):
    status, *values = results
    assert not status, status
    return values[0] if len(values) == 1 else values


@pytest.fixture(scope="module")
def green():
    """A context of 16 multiprocessors, and the handle of a stream in it."""
    import cupy
    from cuda.bindings import driver

    cupy.zeros(1)
    device, kind = checked(driver.cuCtxGetDevice()), driver.CUdevResourceType
    whole = checked(driver.cuDeviceGetDevResource(device, kind.CU_DEV_RESOURCE_TYPE_SM))
    parts, *_ = checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, 16))
    description = checked(driver.cuDevResourceGenerateDesc(parts, 1))
    context = checked(driver.cuGreenCtxCreate(description, device, 1))
    stream = checked(driver.cuGreenCtxStreamCreate(context, 1, 0))
    return int(checked(driver.cuCtxFromGreenCtx(context))), int(stream)


@contextmanager
def current(cupy, context):
    outer = cupy.cuda.driver.ctxGetCurrent()
    cupy.cuda.driver.ctxSetCurrent(context)
    try:
        yield
    finally:
        cupy.cuda.driver.ctxSetCurrent(outer)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_part_of_the_gpu_takes_the_general_path(cupy, green, layout, captured):
    case = Case.around(LAYOUTS[layout](varied(SHAPE)))
    x, dy, weight, bias = map(to_device, (case.x, case.dy, case.weight, case.bias))
    counter, bounds = cupy.array(0), case.bars()

    def step():
        y, saved = nbnorm.batch_norm(x, weight, bias, num_batches_tracked=counter)
        return {"y": y, "dx": nbnorm.batch_norm_backward(dy, saved).dx}

    whole = {name: to_host(array) for name, array in step().items()}
    for afresh in (False, True, False):
        if afresh:
            forget_plans()
        with cupy_stream(green[1]) as stream:
            if captured:
                stream.begin_capture()
            results = step()
            if captured:
                stream.end_capture().launch(stream)
            stream.synchronize()
        assert all(bounds[name].worst(to_host(results[name])) <= 1 for name in results)
    assert counter == 4
    assert all(np.array_equal(to_host(array), whole[name]) for name, array in step().items())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_stream_of_a_small_part(cupy, green, layout):
    case = Case.around(LAYOUTS[layout](varied(SHAPE)))
    arrays = list(map(to_device, (case.x, case.weight, case.bias)))
    with current(cupy, green[0]):
        y, _ = nbnorm.batch_norm(*arrays)
        cupy.cuda.runtime.streamSynchronize(0)
    assert case.bars()["y"].worst(to_host(y)) <= 1


def test_a_torch_layer_on_a_small_part_of_the_gpu(torch, green):
    import nbnorm.torch

    x, dy = (torch.from_numpy(varied(SHAPE, seed=seed)).cuda() for seed in (1, 2))
    layer = nbnorm.torch.BatchNorm2d(SHAPE[1]).cuda()

    def step():
        torch.cuda.synchronize()
        leaf = x.detach().requires_grad_()
        y = layer(leaf)
        results = y, *torch.autograd.grad(y, leaf, dy)
        torch.cuda.synchronize()
        return results

    step()
    whole = step()
    with torch.cuda.stream(torch.cuda.ExternalStream(green[1])):
        for _ in range(2):
            torch.testing.assert_close(step(), whole)
    assert all(map(torch.equal, step(), whole))
    assert layer.num_batches_tracked == 5


def test_a_call_leaves_the_threads_context(cupy, green):
    x = cupy.ones((9, 4, 6, 6), "float32")
    calls = [
        lambda: nbnorm.batch_norm(x),
        lambda: nbnorm.batch_norm(x[::2]),
        lambda: nbnorm.kernels.fast_mean(x),
        lambda: nbnorm.BatchNorm(4, device="cuda").state_dict(),
    ]
    with current(cupy, green[0]):
        for call in 2 * calls:
            call()
            assert cupy.cuda.driver.ctxGetCurrent() == green[0]


def test_the_kernels_run_in_a_second_context():
    script = """
import cupy, nbnorm
x = cupy.arange(4.0).reshape(2, 2)
nbnorm.batch_norm(x, eps=0)
cupy.cuda.runtime.deviceSynchronize()
context = cupy.cuda.driver.ctxCreate(0)
with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
    y, _ = nbnorm.batch_norm(cupy.array([[0.0, 1.0], [2.0, 3.0]]), eps=0)
print(cupy.cuda.driver.ctxGetCurrent() == context, y.get().tolist())
"""
    done = python("-c", script)
    assert done.stdout == "True [[-1.0, -1.0], [1.0, 1.0]]\n", done.stderr


@pytest.mark.optional
def test_a_model_on_the_second_gpu_leaves_the_first_alone(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    script = """
import threading, torch, nbnorm.torch
from nbnorm.torch.ops import launches
layer, x = nbnorm.torch.BatchNorm2d(4).to("cuda:1"), torch.randn(8, 4, 6, 6, device="cuda:1")
def twice():
    first = layer(x)
    del launches.run_forward
    print(torch.equal(layer(x), first), torch.cuda.current_device())
(thread := threading.Thread(target=twice)).start()
thread.join()
print(torch._C._cuda_hasPrimaryContext(0))
"""
    done = python("-c", script)
    assert done.stdout == "True 0\nFalse\n", done.stderr
