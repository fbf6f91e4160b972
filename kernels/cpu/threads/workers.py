"""Starts the threads that serve a work queue."""

import ctypes
import sys
from contextlib import suppress
from ctypes import PYFUNCTYPE, c_size_t, c_void_p, pythonapi
from threading import Thread

from ... import locks
from ..codegen.compiler import compiled
from ..codegen.variants import Variant
from .queue import LINE, LOCK, WorkQueue, lead, range_of, serve

# Neither a queue nor its locks are ever freed, since workers may still look at them while the
# interpreter shuts down.
_allocate = PYFUNCTYPE(c_void_p, c_size_t, c_size_t)(("PyMem_RawCalloc", pythonapi))

if sys.platform == "win32":
    _give_way = ctypes.windll.kernel32.SwitchToThread
else:
    _give_way = ctypes.CDLL(None).sched_yield


class Workers:
    def __init__(self, threads: int) -> None:
        address = -(-_allocate(threads + 2, LINE) // LINE) * LINE
        functions = locks.acquire, locks.release, _give_way
        self.queue = WorkQueue(address, threads, *map(locks.address_of, functions))
        self.lead = compiled(Variant(lead, "float32")).entry_point
        self._serve = compiled(Variant(serve, "float32")).entry_point

    def start(self) -> None:
        # At exit, or at the system's limit, no thread starts: the others then empty its range.
        with suppress(RuntimeError):
            for worker in range(1, self.queue.workers):
                c_void_p.from_address(
                    range_of(self.queue, worker) + LOCK
                ).value = locks.taken_lock()
                Thread(
                    None, self._serve, f"nbnorm-{worker}", (self.queue, worker), daemon=True
                ).start()
