"""cuDNN's convolutions against float64."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbnorm import BackendError, cudnn
from nbnorm.cudnn.graph import autotune as tuner
from nbnorm.testing.arrays.transfer import LAYOUTS, channels_last, stored_like, to_device, to_host
from nbnorm.testing.oracle.tolerances import TOLERANCE

from ..support import DTYPES, assert_same_bits, normal, python, unaligned
from ..support.convolution_reference import Convolution, convolutions
from ..support.cudnn import assert_close, few_examples, sliced

pytestmark = pytest.mark.cudnn

TF32 = 4e-3  # twice the error of a product whose two factors are cut to 10 bits
SMALL = Convolution((2, 8, 6, 7), (16, 8, 3, 2), (1, 2), (1, 0), (1, 1))
WIDE = Convolution((8, 64, 14, 14), (64, 64, 3, 3), (1, 1), (1, 1), (1, 1))
LAYERS = {  # cuDNN keeps its tuned kernels for shapes like these
    "wide": WIDE,
    "stem": Convolution((2, 3, 32, 32), (64, 3, 7, 7), (2, 2), (3, 3), (1, 1)),
    "shortcut": Convolution((4, 64, 14, 14), (128, 64, 1, 1), (2, 2), (0, 0), (1, 1)),
    "depthwise": Convolution((4, 32, 14, 14), (32, 1, 3, 3), (1, 1), (1, 1), (1, 1), 32),
    "one channel": Convolution((4, 1, 16, 16), (32, 1, 3, 3), (1, 1), (1, 1), (1, 1)),
    "one position": Convolution((8, 32, 4, 4), (16, 32, 4, 4), (1, 1), (0, 0), (1, 1)),
    "sound": Convolution((4, 32, 100), (32, 32, 5), (2,), (4,), (2,)),
    "video": Convolution((2, 32, 4, 8, 8), (32, 32, 3, 3, 3), (1, 2, 2), (1, 1, 1), (1, 1, 1)),
}


def launch(problem, x, w, dy, outs=(None,) * 3, biases=(None,) * 2, **options):
    options |= problem.options
    return {
        "y": cudnn.convolution_forward(x, w, biases[0], out=outs[0], **options),
        "dx": cudnn.convolution_backward_data(dy, w, x.shape, biases[1], out=outs[1], **options),
        "dw": cudnn.convolution_backward_filter(x, dy, w.shape, out=outs[2], **options),
    }


def fetched(results):
    return {name: to_host(array) for name, array in results.items()}


def judge(problem, arrays, results, biases=(), tensor_cores="auto"):
    """Errors scale with the largest result, or with its terms where they cancel."""

    def solve(x, w, dy):
        return {
            "y": problem.forward(x, w),
            "dx": problem.backward_data(dy, w),
            "dw": problem.backward_filter(x, dy),
        }

    dtype = arrays[0].dtype
    exact, squares = solve(*arrays), solve(*(array.astype(np.float64) ** 2 for array in arrays))
    for name, bias in zip(("y", "dx"), biases, strict=False):
        exact[name] += bias.astype(np.float64).reshape(-1, *[1] * len(problem.stride))
    tolerance = TF32 if (dtype.name, tensor_cores) == ("float32", "auto") else TOLERANCE[dtype.name]
    allowed = {
        name: tolerance * max(np.abs(exact[name]).max(), squares[name].max() ** 0.5)
        for name in exact
    }
    assert {result.dtype for result in results.values()} == {dtype}
    assert_close(results, exact, allowed, (problem, dtype, [array.strides for array in arrays]))


def check(problem, dtype, layout="nchw", tensor_cores="auto", **options):
    arrays = [LAYOUTS[layout](array) for array in problem.arrays(dtype)]
    results = launch(problem, *map(to_device, arrays), tensor_cores=tensor_cores, **options)
    results = fetched(results)
    judge(problem, arrays, results, tensor_cores=tensor_cores)
    return results


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axes", [1, 2, 3])
@few_examples(6)
@given(st.data())
def test_parity(axes, dtype, layout, data):
    check(
        data.draw(convolutions(axes)),
        dtype,
        layout,
        tensor_cores=data.draw(st.sampled_from(["auto", "never"]), "tensor_cores"),
        deterministic=data.draw(st.booleans(), "deterministic"),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_the_order_of_its_results(name, dtype, layout):
    results = check(LAYERS[name], dtype, layout)
    if name != "one channel":  # whose order does not show
        assert all(np.shares_memory(LAYOUTS[layout](each), each) for each in results.values())


@pytest.mark.parametrize("autotune", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tf32_stays_off_after_it_has_been_on(layout, autotune):
    check(WIDE, "float32", layout, autotune=autotune)
    check(WIDE, "float32", layout, autotune=autotune, tensor_cores="never")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_bias(dtype, layout):
    arrays = [LAYOUTS[layout](array) for array in SMALL.arrays(dtype)]
    biases = normal(16, dtype), normal((1, 8, 1, 1), "float32")
    results = launch(SMALL, *map(to_device, arrays), biases=[to_device(each) for each in biases])
    judge(SMALL, arrays, fetched(results), biases)


@pytest.mark.parametrize("data", LAYOUTS)
def test_data_and_filter_in_different_orders(data):
    x, w, dy = SMALL.arrays("float32")
    arrays = (x, channels_last(w), dy) if data == "nchw" else (channels_last(x), w, dy)
    judge(SMALL, arrays, fetched(launch(SMALL, *map(to_device, arrays))))


@pytest.mark.parametrize("view", [sliced, unaligned])
def test_awkward_inputs(view):
    arrays = [view(channels_last(array)) for array in SMALL.arrays("float16")]
    judge(SMALL, arrays, fetched(launch(SMALL, *map(to_device, arrays))))


@pytest.mark.parametrize("view", [np.ascontiguousarray, channels_last, sliced, unaligned])
def test_out_is_overwritten_and_returned(view):
    x, w, dy = arrays = SMALL.arrays("float32")
    outs = [to_device(stored_like(view(array), np.nan)) for array in (dy, x, w)]
    results = launch(SMALL, *map(to_device, arrays), outs)
    assert all(result is out for result, out in zip(results.values(), outs, strict=True))
    judge(SMALL, arrays, fetched(results))


def test_an_empty_batch():
    problem = replace(SMALL, x_shape=(0, 8, 6, 7))
    x, w, dy = problem.arrays("float32")
    outs = None, None, to_device(np.full_like(w, np.nan))
    results = fetched(launch(problem, *map(to_device, (x, w, dy)), outs))
    assert (results["y"].shape, results["dx"].shape) == (dy.shape, x.shape)
    assert not results["dw"].any()


@pytest.mark.parametrize("tensor_cores", ["auto", "never"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_deterministic(dtype, tensor_cores, monkeypatch):
    monkeypatch.delattr(tuner, "_fastest_first")  # timing must play no part
    options = {"deterministic": True, "autotune": True, "tensor_cores": tensor_cores}
    first, arrays = check(WIDE, dtype, **options), [to_device(a) for a in WIDE.arrays(dtype)]
    for _ in range(5):
        tuner._CHOSEN.plans.clear()
        assert_same_bits(first, fetched(launch(WIDE, *arrays, **options)))


@pytest.mark.parametrize("limit", [0, 2**20])
def test_autotune_keeps_to_the_limit_and_remembers(limit, monkeypatch):
    tuner._CHOSEN.plans.clear()
    check(WIDE, "float16", autotune=True, workspace_limit=limit)
    assert [plan.workspace_bytes <= limit for plan in tuner._CHOSEN.plans.values()] == [True] * 3
    monkeypatch.delattr(tuner, "plans")
    check(WIDE, "float16", autotune=True, workspace_limit=limit)


def test_old_choices_are_forgotten(monkeypatch):
    tuner._CHOSEN.plans.clear()
    monkeypatch.setattr(tuner, "MOST_REMEMBERED", 2)
    check(SMALL, "float32")
    assert len(tuner._CHOSEN.plans) == 2


def test_threads_on_streams_of_their_own(cupy):
    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            return [check(SMALL, "float32", deterministic=True) for _ in range(3)][-1]

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(work, range(3))
    for other in others:
        assert_same_bits(first, other)


def test_a_captured_graph(cupy):
    arrays = WIDE.arrays("float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, w, dy = map(to_device, arrays)
        launch(WIDE, x, w, dy, autotune=True)
        stream.begin_capture()
        try:
            results = launch(WIDE, x, w, dy, autotune=True)
            with pytest.raises(BackendError, match="autotune waits for the device"):
                cudnn.convolution_forward(x, w, stride=5, autotune=True)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        judge(WIDE, arrays, fetched(results))


def test_torch_tensors_give_torch_tensors(torch):
    arrays = [channels_last(array) for array in SMALL.arrays("float32")]
    results = launch(SMALL, *(torch.from_numpy(array).cuda() for array in arrays))
    judge(SMALL, arrays, {name: result.cpu().numpy() for name, result in results.items()})


def test_out_of_another_library_gets_its_bias_last(torch, cupy):
    x, w, bias = (torch.ones(shape, device="cuda") for shape in [(2, 4, 5, 5), (6, 4, 3, 3), (6,)])
    out = cupy.empty((2, 6, 3, 3), "float32")
    for _ in range(2):  # the first call loads kernels, which may wait for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            cudnn.convolution_forward(x, w, bias, out=out)
    torch.cuda.synchronize()
    np.testing.assert_allclose(to_host(out), 37, rtol=TF32)


def test_memory_is_flat(cupy):
    arrays, pool, sizes = [to_device(a) for a in WIDE.arrays("float32")], cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        for _ in range(100):
            launch(WIDE, *arrays)
            sizes.append((pool.used_bytes(), pool.total_bytes()))
    assert set(sizes[5:]) == {(0, sizes[5][1])}


def test_the_example_learns():
    done = python("-m", "examples.convnet")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1].rstrip("%")) > 90, done.stdout
