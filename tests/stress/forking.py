"""The CPU back end in children that are forked while other threads use it.

python -m tests.stress.forking cold|loader
"""

import faulthandler
import hashlib
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import nbnorm

from ..support import varied

HANG_SECONDS = 90
X = varied((64, 5, 64, 64))  # large enough for the pool of workers


def digest(_=None):
    return hashlib.sha256(nbnorm.batch_norm(X)[0].tobytes()).hexdigest()


def fork_a_digest():
    """Returns what waits for the child's answer, which is empty if it hung."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(HANG_SECONDS // 2)
            os.write(writer, digest().encode())
        finally:
            os._exit(0)
    os.close(writer)
    return lambda: os.waitpid(child, 0) and os.read(reader, 64).decode()


def when_cold():
    """Three threads make the process's first call, and it forks as they reach each slow stage."""
    with ThreadPoolExecutor(3) as pool:
        firsts, children = [pool.submit(digest) for _ in range(3)], []
        for stage in ("numba", "nbnorm.kernels.cpu.nchw", "nbnorm.kernels.cpu.threads.workers"):
            while stage not in sys.modules and not firsts[0].done():
                time.sleep(0.001)
            children.append(fork_a_digest())
    return [first.result() for first in firsts] + [answer() for answer in children]


def in_a_loader():
    """A thread is inside a call nearly all the time, and so when the loader forks."""
    import torch

    def keep_calling():
        while not done.is_set():
            nbnorm.batch_norm(X)

    def on_a_tensor(_):
        y = nbnorm.torch.batch_norm(torch.from_numpy(X), None, None, training=True)
        return hashlib.sha256(y.numpy().tobytes()).hexdigest()

    digests, done = [digest()], Event()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_calling)
        try:
            for work in (digest, on_a_tensor):
                digests += torch.utils.data.DataLoader(
                    range(4), num_workers=2, collate_fn=work, multiprocessing_context="fork"
                )
        finally:
            done.set()
    busy.result()
    return digests


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    print(*{"cold": when_cold, "loader": in_a_loader}[sys.argv[1]](), sep=",")
