"""Ctrl-C in a process's first call leaves the process usable."""

import signal
import threading

import pytest

from nbnorm.kernels.jit.fork_lock import uninterrupted

from ..support import long_run, python

SCRIPT = """
import signal, sys, threading
import numpy as np, nbnorm
from nbnorm.kernels.tensor.array import import_cupy
from nbnorm.kernels.gpu.codegen.cubins import cubin
from nbnorm.kernels.gpu.codegen.variants import CLEAR_PARTIALS

event, subject, call = sys.argv[1:]
sent, seen = threading.Event(), threading.Event()

def press_ctrl_c(name, arguments):
    if name == event and subject in str(arguments[0]) and not sent.is_set():
        sent.set()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        seen.wait(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press_ctrl_c)
try:
    eval(call)
except KeyboardInterrupt:
    seen.set()
print(seen.is_set(), eval(call))
"""
ON_CPU = "nbnorm.batch_norm(np.float32([[1], [3]]), eps=0)[0].tolist() == [[-1], [1]]"
FOR_GPU = "b'ELF' in cubin(CLEAR_PARTIALS, 90)"
CUPY = "import_cupy().dtype('f4').itemsize == 4"
COMPILER = pytest.mark.compiler
MOMENTS = [
    ("import", "numba.core.typing.templates", ON_CPU),
    ("import", "numba.np.arraymath", ON_CPU),
    ("import", "nbnorm.kernels.cpu.epilogue", ON_CPU),
    ("tempfile.mkdtemp", "", ON_CPU),
    pytest.param("import", "numba.cuda.dispatcher", FOR_GPU, marks=COMPILER),
    pytest.param("import", "numba.cuda.np.arraymath", FOR_GPU, marks=COMPILER),
    pytest.param("import", "cupy._core.fusion", CUPY, marks=COMPILER),
    pytest.param("import", "cupy.linalg", CUPY, marks=COMPILER),
]


@pytest.mark.parametrize(
    ("event", "subject", "call"),
    MOMENTS if long_run() else MOMENTS[1::2],
    ids=lambda text: text[:30],
)
def test_the_interrupt_arrives_and_the_next_call_works(tmp_path, event, subject, call):
    done = python("-c", SCRIPT, event, subject, call, NBNORM_CACHE_DIR=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


def test_interrupted_work_ends_before_the_next_begins():
    order, seen = [], threading.Event()

    def work():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        seen.wait(60)
        order.append(uninterrupted(str, "first"))

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            uninterrupted(work)
    finally:
        signal.signal(signal.SIGINT, handler)
        seen.set()
    uninterrupted(order.append, "second")
    assert order == ["first", "second"]


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        uninterrupted(divmod, 1, 0)
