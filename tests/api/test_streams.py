"""Streams, threads, graphs, memory and other libraries' arrays, on a GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import nbnorm
from nbnorm.kernels.gpu.runtime.launcher import gpu
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import assert_same_bits, assert_within_tolerance, python, varied

pytestmark = pytest.mark.gpu

SHAPE = (64, 24, 28, 28)  # several blocks share a channel
BACKENDS = ["cuda", pytest.param("cudnn", marks=pytest.mark.cudnn)]


@pytest.fixture(params=LAYOUTS)
def case(request):
    return Case.around(LAYOUTS[request.param](varied(SHAPE)))


@pytest.fixture
def slow_copy(cupy):
    wait = "for (long long start = clock64(); clock64() - start < 100000000;) {}"
    return cupy.ElementwiseKernel("T x", "T y", f"if (i < 32) {{ {wait} }} y = x;", "slow_copy")


def step(x, dy, weight, bias, **options):
    y, saved = nbnorm.batch_norm(x, weight, bias, **options)
    gradients = nbnorm.batch_norm_backward(dy, saved)
    return {"y": y, "dx": gradients.dx, "dweight": gradients.dweight, "dbias": gradients.dbias}


def on_device(case):
    return [to_device(array) for array in (case.x, case.dy, case.weight, case.bias)]


def on_host(results):
    return {name: to_host(array) for name, array in results.items()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_work_follows_the_current_stream_without_waiting(cupy, slow_copy, case, backend):
    x, *others = on_device(case)
    options = {"backend": nbnorm.cudnn.Backend("spatial") if backend == "cudnn" else backend}
    serial = on_host(step(x, *others, **options))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late = cupy.zeros_like(x)
        step(late, *others, **options)  # so that the pool has the memory
        slow_copy(x, late)
        results = step(late, *others, **options)
        stream.synchronize()
    assert_same_bits(on_host(results), serial)


def test_two_streams_in_two_threads(cupy, slow_copy, case):
    x, *others = on_device(case)
    serial = on_host(step(x, *others))

    def work(_):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            late = slow_copy(x, cupy.zeros_like(x))
            results = [step(late, *others) for _ in range(20)]
            stream.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(work, range(2)):
            for result in results:
                assert_same_bits(on_host(result), serial)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_that_fill_the_card_and_wait_do_not_hang_on_eight_streams(cupy, layout):
    """Graphs, so that the launches come faster than the card takes them."""
    arrays = on_device(Case.around(LAYOUTS[layout](varied((64, 32, 56, 56)))))
    serial = on_host(step(*arrays))
    captured = []
    for _ in range(8):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            results = [step(*arrays) for _ in range(3)]
            captured.append((stream.end_capture(), stream, results))
    for _ in range(20):
        for graph, stream, _ in captured:
            graph.launch(stream)
            with stream:
                step(*arrays)
    cupy.cuda.Device().synchronize()
    for _, _, results in captured:
        assert_same_bits(on_host(results[-1]), serial)


@pytest.mark.parametrize("training", [True, False])
def test_a_chain_of_calls_each_on_the_last_ones_result(cupy, case, training):
    """A launch may start before the one before it has ended."""

    def chain(x, dy, weight, bias, state, between):
        for _ in range(8):
            x, saved = nbnorm.batch_norm(x, weight, bias, **state, training=training)
            between()
            gradients = nbnorm.batch_norm_backward(dy, saved, out=dy)
            between()
            nbnorm.kernels.add_bias(x, nbnorm.kernels.fast_mean(dy))
            between()
        return {"x": x, "dy": dy, "dbias": gradients.dbias, **state}

    def inputs():
        names = "running_mean", "running_var"
        return *on_device(case), {name: to_device(getattr(case, name)) for name in names}

    serial, given = on_host(chain(*inputs(), cupy.cuda.Device().synchronize)), inputs()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        results = chain(*given, lambda: None)
        stream.end_capture().launch(stream)
        stream.synchronize()
    assert_same_bits(on_host(results), serial)


def test_a_repeated_call_is_still_checked_and_uses_its_own_arrays(cupy):
    cases = [
        Case.around(varied(SHAPE, seed=seed), seed, True, activation="relu") for seed in (1, 2)
    ]
    for each in cases:
        assert_within_tolerance(each, each.run("cuda", False))
    x, table = cupy.ones((4, 8), "float32"), cupy.ones(32, "float32")
    for _ in range(2):
        nbnorm.batch_norm(x, running_mean=table[:8], running_var=table[8:16], ddof=1)
    with pytest.raises(ValueError, match="must not overlap"):
        nbnorm.batch_norm(x, running_mean=table[:8], running_var=table[4:12], ddof=1)
    with pytest.raises(TypeError, match="ddof must be an integer"):
        nbnorm.batch_norm(x, running_mean=table[:8], running_var=table[8:16], ddof=1.0)
    nbnorm.batch_norm(x, channel_axis=(1,))
    with pytest.raises(TypeError, match="channel_axis must be an axis"):
        nbnorm.batch_norm(x, channel_axis=(1.0,))


def test_work_follows_torchs_stream(torch, case):
    x, *others = (torch.from_numpy(a).cuda() for a in (case.x, case.dy, case.weight, case.bias))
    others[0] = others[0].flip(0).mT.contiguous().mT  # dy is copied, on that stream too
    serial = step(x, *others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(100_000_000)
        results = step(late.copy_(x), *others)
    torch.cuda.synchronize()
    assert all(torch.equal(results[name], serial[name]) for name in serial)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_captured_step_equals_eager_steps(cupy, case, momentum, backend):
    if backend == "cudnn":  # persistent mode's bits vary
        backend = nbnorm.cudnn.Backend("spatial")
    options = {"momentum": momentum, "backend": backend}

    def fresh_state():
        mean, variance = cupy.zeros(SHAPE[1], "float32"), cupy.ones(SHAPE[1], "float32")
        return {"running_mean": mean, "running_var": variance, "num_batches_tracked": cupy.array(0)}

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, *others = on_device(case)
        eager, replayed = fresh_state(), fresh_state()
        step(x, *others, **fresh_state(), **options)
        stream.begin_capture()
        outputs = step(x, *others, **replayed, **options)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(size, "uint8") for size in (512, 1024, 4096, 65536) * 8]
        for _ in range(10):
            nbnorm.kernels.add_bias(x, others[1])
            graph.launch(stream)
            assert_same_bits(on_host(outputs), on_host(step(x, *others, **eager, **options)))
        assert_same_bits(on_host(replayed), on_host(eager))
        assert replayed["num_batches_tracked"].get() == 10
        assert not any(array.get().any() for array in bystanders)


def test_a_graphs_temporaries_go_when_the_graph_has(cupy):
    x, pool = cupy.ones((64, 8, 64, 64), "float32")[::2], cupy.get_default_memory_pool()
    used = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        nbnorm.batch_norm(x, out=x)  # x is not dense, so each call makes two copies of it
        for _ in range(100):
            stream.begin_capture()
            nbnorm.batch_norm(x, out=x)
            stream.end_capture().launch(stream)
            stream.synchronize()
            used.append(pool.used_bytes())
    assert min(used[-10:]) - used[0] < 20 * x.nbytes


@pytest.mark.cudnn
def test_a_graph_keeps_the_copies_of_a_refused_call(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, pool = cupy.ones((64, 8, 64, 64), "float32")[::2], cupy.cuda.MemoryPool()
        nbnorm.batch_norm(x, backend="cudnn")  # x is not dense, so each call copies it first
        stream.begin_capture()
        with cupy.cuda.using_allocator(pool.malloc), suppress(nbnorm.BackendError):
            nbnorm.batch_norm(x, activation="mish", backend="cudnn")
        graph = stream.end_capture()
        gc.collect()
        assert x.nbytes <= pool.used_bytes() < 2 * x.nbytes  # the copy, and no y
        graph.launch(stream)
        stream.synchronize()


def test_a_capture_refuses_a_counter_on_the_host(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones((4, 2))
        stream.begin_capture()
        with pytest.raises(ValueError, match="replays cannot count on the host"):
            nbnorm.batch_norm(x, num_batches_tracked=np.array(0))
        stream.end_capture()


def test_dlpack_and_the_array_interface_give_cupy_results(cupy, slow_copy, case):
    x = to_device(case.x)
    expected, _ = nbnorm.batch_norm(x)
    dlpack = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    with cupy.cuda.Stream(non_blocking=True) as producer:
        late = slow_copy(x, cupy.zeros_like(x))
        interface = SimpleNamespace(__cuda_array_interface__=late.__cuda_array_interface__)
    assert interface.__cuda_array_interface__["stream"] == producer.ptr
    for foreign in (interface, dlpack):
        y, _ = nbnorm.batch_norm(foreign)
        assert isinstance(y, cupy.ndarray)
        assert (y == expected).all()


def test_a_numba_array_is_taken_without_a_copy(cupy):
    from numba import cuda

    x = cuda.to_device(varied((8, 3, 5)))
    expected, _ = nbnorm.batch_norm(cupy.asarray(x))
    nbnorm.batch_norm(x, out=x)
    assert (x.copy_to_host() == expected.get()).all()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("plane", [(32, 32), (7, 7)])
def test_memory_beyond_the_results_does_not_grow_with_the_tensor(cupy, layout, plane):
    def extra_bytes(batch):
        x = cupy.ones((batch, 16, *plane) if layout == "nchw" else (batch, *plane, 16), "float32")
        asked = []

        def allocate(nbytes):
            asked.append(nbytes)
            return cupy.get_default_memory_pool().malloc(nbytes)

        with cupy.cuda.using_allocator(allocate):
            step(x, x, None, None, channel_axis=1 if layout == "nchw" else -1)
        return sum(asked) - 2 * x.nbytes

    card = gpu(cupy.cuda.Device().id).props
    bound = 16 * card.multiprocessors * card.blocks_per_sm * 32  # channels x blocks x a record
    assert max(extra_bytes(batch) for batch in (16, 256, 4096, 16384)) < bound


def test_a_second_process_does_not_import_numba():
    script = (
        "import sys, cupy, nbnorm\n"
        "y, _ = nbnorm.batch_norm(cupy.arange(4.0).reshape(2, 2), eps=0)\n"
        "print(y.get().tolist(), 'numba' in sys.modules)"
    )
    python("-c", script)
    assert python("-c", script).stdout == "[[-1.0, -1.0], [1.0, 1.0]] False\n"


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize(
    "scenario",
    ["in_eight_threads", "beside_a_long_kernel", "beside_a_second_process", "as_two_graphs"],
)
def test_a_crowded_gpu_gives_the_same_bits_and_no_hang(scenario, library):
    pytest.importorskip(library)
    done = python("-m", "tests.stress.crowding", scenario, library)
    assert (done.returncode, done.stdout) == (0, "same bits\n"), done.stderr
