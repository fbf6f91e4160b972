"""What is particular to the CPU back end, and to importing the package."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nbnorm
from nbnorm.kernels.cpu import passes
from nbnorm.kernels.cpu.codegen.compiler import compiled
from nbnorm.kernels.cpu.codegen.variants import finalizer_variant
from nbnorm.kernels.cpu.threads.pool import run_shared
from nbnorm.kernels.dtypes import FLOAT32
from nbnorm.kernels.formulas.batch_norm import differentiate_frozen
from nbnorm.kernels.formulas.structs import StatsPtr
from nbnorm.testing.oracle.cases import Case

from ..support import assert_same_bits, assert_within_tolerance, forget_plans, python, varied

DIGEST = """
import hashlib, numpy as np, nbnorm
x = np.random.default_rng(0).standard_normal((64, 5, 64, 64), np.float32)
def digest():
    y, saved = nbnorm.batch_norm(x)
    dx = nbnorm.batch_norm_backward(x[::-1], saved).dx
    grouped, _ = nbnorm.group_norm(x.reshape(2, 8, -1), 2)
    return hashlib.sha256(dx.tobytes() + grouped.tobytes()).hexdigest()
"""


def test_importing_loads_nothing_slow():
    done = python("-c", "import sys, nbnorm; print(*sys.modules)")
    assert "nbnorm" in done.stdout.split()
    assert not {"numba", "cupy", "torch", "rich", "ml_dtypes"} & set(done.stdout.split())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("weight", [1, 1 + 2**-8, 1.5, 2**-11, 300.7])
def test_every_16_bit_value_is_widened_and_rounded_as_numpy_does(runner, dtype, weight):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1)
    scale = np.float32([weight])
    case = Case(x, x, scale, None, np.zeros(1), np.ones(1), {"training": False, "eps": 0})
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * scale).astype(dtype).astype(float)
        np.testing.assert_array_equal(runner.run(case)["y"].astype(float), expected)


def test_callers_in_many_threads():
    case = Case.around(varied((32, 6, 48, 48)))
    serial = case.run("cpu", True)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: case.run("cpu", True), range(12)):
            assert_same_bits(results, serial)


def test_the_bits_are_the_same_in_any_number_of_threads_after_a_fork_and_at_exit():
    script = DIGEST + (
        "import atexit, os\n"
        "print(digest(), flush=True)\n"
        "atexit.register(lambda: print(digest(), flush=True))\n"
        "if os.fork(): os.wait()\n"
        "else: print(digest(), flush=True); os._exit(0)\n"
    )
    digests = [python("-c", script, NBNORM_NUM_THREADS=n).stdout.split() for n in (1, 3, 40)]
    assert digests[0] == digests[1] == digests[2] == digests[0][:1] * 3
    assert len(digests[0]) == 3


@pytest.mark.parametrize(("scenario", "answers"), [("cold", 6), ("loader", 9)])
def test_a_fork_while_other_threads_import_compile_or_call(scenario, answers, tmp_path):
    if scenario == "loader":
        pytest.importorskip("torch")
    empty_cache = {"NBNORM_CACHE_DIR": tmp_path} if scenario == "cold" else {}
    done = python("-m", "tests.stress.forking", scenario, NBNORM_NUM_THREADS=3, **empty_cache)
    digests = done.stdout.strip().split(",")
    assert digests == digests[:1] * answers, done.stderr
    assert "Exception ignored" not in done.stderr


@pytest.mark.parametrize("threads", [2, 7])
def test_shared_work_is_whole_and_in_bounds_when_the_call_returns(threads):
    kernel = compiled(finalizer_variant(differentiate_frozen, FLOAT32))

    def call_often(seed):
        random = np.random.default_rng(seed)
        table = random.random((6, 3000), np.float32)
        saved = StatsPtr(table.ctypes.data, table.strides[0])
        for count, grain in random.integers(1, (3000, 200), (300, 2)).tolist():
            alone, shared = np.full((2, 3200, 4), -1, np.float32)
            run_shared(kernel, count, grain, 1, alone.ctypes.data, saved)
            run_shared(kernel, count, grain, threads, shared.ctypes.data, saved)
            assert (shared == alone).all()
            assert (shared[:, 1] >= 0).sum() == count

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call_often, range(3)))


def test_an_interrupt_leaves_the_workers_usable():
    script = DIGEST + (
        "import signal\n"
        "signal.signal(signal.SIGALRM, signal.default_int_handler)\n"
        "print(digest())\n"
        "for trial in range(1, 40):\n"
        "    try:\n"
        "        signal.setitimer(signal.ITIMER_REAL, trial * 5e-5)\n"
        "        while True: nbnorm.batch_norm(x)\n"
        "    except KeyboardInterrupt: print(digest())\n"
    )
    done = python("-c", script, NBNORM_NUM_THREADS=4)
    digests = done.stdout.split()
    assert digests == digests[:1] * 40
    assert (len(digests), done.returncode) == (40, 0), done.stderr


def test_idle_workers_go_to_sleep_and_a_call_wakes_them():
    script = DIGEST + (
        "import ctypes, time\n"
        "from nbnorm.kernels.cpu.threads import pool, queue\n"
        "digest()\n"
        "shared = pool._WORKERS[4].queue\n"
        "flags = [ctypes.c_int64.from_address(queue.range_of(shared, worker) + queue.ASLEEP)\n"
        "         for worker in (1, 2, 3)]\n"
        "while not all(flag.value for flag in flags): time.sleep(0.01)\n"
        "while all(flag.value for flag in flags): nbnorm.batch_norm(x)\n"
        "while not all(flag.value for flag in flags): time.sleep(0.01)\n"
        "print('asleep again')\n"
    )
    done = python("-c", script, NBNORM_NUM_THREADS=4)
    assert done.stdout == "asleep again\n", done.stderr


@pytest.mark.parametrize("shape", [(8, 5, 67, 67), (999, 301)])
def test_working_in_place_gives_the_same_bits(shape):
    x, dy = varied(shape), varied(shape, seed=2)
    y, saved = nbnorm.batch_norm(x)
    dx = nbnorm.batch_norm_backward(dy, saved).dx
    nbnorm.batch_norm_backward(dy, saved, out=dy)
    nbnorm.batch_norm(x, out=x)
    assert_same_bits({"y": x, "dx": dy}, {"y": y, "dx": dx})


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
@pytest.mark.optional
def test_a_big_output_for_pytorch_asks_for_huge_pages(torch):
    y, _ = nbnorm.batch_norm(torch.rand(8, 4, 512, 512))
    middle = y.data_ptr() + y.nbytes // 2
    maps = Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.M | re.S)
    advised = [(int(low, 16), int(high, 16)) for low, high, flags in mappings if " hg" in flags]
    assert any(low <= middle < high for low, high in advised)


def test_a_bad_thread_count_is_named():
    done = python("-c", DIGEST + "digest()", NBNORM_NUM_THREADS="many")
    assert "NBNORM_NUM_THREADS must be a positive integer, got 'many'" in done.stderr


def test_an_array_that_is_not_aligned_to_its_elements():
    x = varied((4, 3, 5))
    odd = np.ndarray(x.shape, x.dtype, bytearray(b"\0" + x.tobytes()), 1)
    assert (nbnorm.batch_norm(odd)[0] == nbnorm.batch_norm(x)[0]).all()


SMALL_PLANES = [(32, 601, 5, 5), (2, 5003, 1, 31), (1, 9001, 3, 3), (70, 1031, 2), (9001, 3, 7)]


@pytest.mark.parametrize("shape", SMALL_PLANES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"training": False}, {"activation": "silu"}, {"activation": "relu", "residual": True}],
    ids=["plain", "inference", "silu", "residual"],
)
def test_small_planes_are_right_in_any_number_of_threads(monkeypatch, no_plans, shape, options):
    case, results = Case.around(varied(shape), **options), []
    for threads in (1, 5):
        monkeypatch.setattr(passes, "thread_count", lambda threads=threads: threads)
        forget_plans()
        results.append(case.run("cpu", True))
    assert_within_tolerance(case, results[0])
    assert_same_bits(*results)


@pytest.mark.parametrize("shape", [(32, 2048, 5, 5), (2, 100000, 1, 31)], ids=str)
def test_small_planes_are_shared_out_by_channel(monkeypatch, no_plans, shape):
    plans, plan = [], passes.plan
    monkeypatch.setattr(passes, "plan", lambda layout: plans.append(plan(layout)) or plans[-1])
    nbnorm.batch_norm(np.zeros(shape, np.float32))
    ((_, parts, blocks, _),) = plans
    assert parts == 1
    assert blocks >= passes.ENOUGH_PARTS
