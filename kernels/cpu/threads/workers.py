"""Starts the threads that serve a board."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from ctypes import PYFUNCTYPE, c_size_t, c_void_p, pythonapi
from threading import Thread

from ... import locks
from ..codegen.compiler import compiled
from ..codegen.variants import Variant
from .queue import LINE, LOCK, Board, lane_of, lead, serve

# Neither a board nor its locks are ever freed, since workers may still look at them while the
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
        self.board = Board(address, threads, *map(locks.address_of, functions))
        self.lead = compiled(Variant(lead, "float32")).entry_point
        self._serve = compiled(Variant(serve, "float32")).entry_point

    def start(self) -> None:
        # At exit, or at the system's limit, no thread starts: the others then empty its lane.
        with suppress(RuntimeError):
            for seat in range(1, self.board.lanes):
                c_void_p.from_address(lane_of(self.board, seat) + LOCK).value = locks.taken_lock()
                Thread(None, self._serve, f"nbnorm-{seat}", (self.board, seat), daemon=True).start()
