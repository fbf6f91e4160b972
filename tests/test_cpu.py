"""What is particular to the CPU back end, and to importing the package."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbnorm
from nbnorm.testing.cases import Case

from .support import assert_same_bits, python, varied

DIGEST = """
import hashlib, numpy as np, nbnorm
x = np.random.default_rng(0).standard_normal((64, 5, 64, 64), np.float32)
def digest():
    y, saved = nbnorm.batch_norm(x)
    return hashlib.sha256(nbnorm.batch_norm_backward(x[::-1], saved).dx.tobytes()).hexdigest()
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
    digests = [python("-c", script, NBNORM_NUM_THREADS=n).stdout.split() for n in (1, 3)]
    assert digests[0] == digests[1] == digests[0][:1] * 3
    assert len(digests[0]) == 3


def test_a_bad_thread_count_is_named():
    done = python("-c", DIGEST + "digest()", NBNORM_NUM_THREADS="many")
    assert "NBNORM_NUM_THREADS must be a positive integer, got 'many'" in done.stderr


def test_an_array_that_is_not_aligned_to_its_elements():
    x = varied((4, 3, 5))
    odd = np.ndarray(x.shape, x.dtype, bytearray(b"\0" + x.tobytes()), 1)
    assert (nbnorm.batch_norm(odd)[0] == nbnorm.batch_norm(x)[0]).all()
