"""Starts the threads that serve a board."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from ctypes import PYFUNCTYPE, c_int, c_size_t, c_void_p, pythonapi
from threading import Thread
from typing import Any

from ..dtypes import FLOAT32
from .board import LINE, LOCK, Board, lane_of
from .compiler import compiled

# Python's C locks work on every system and need no GIL. Neither they nor the board are ever freed,
# since workers may still look at them while the interpreter shuts down.
_allocate = PYFUNCTYPE(c_void_p, c_size_t, c_size_t)(("PyMem_RawCalloc", pythonapi))
_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
_acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))
_release = PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", pythonapi))

if sys.platform == "win32":
    _give_way = ctypes.windll.kernel32.SwitchToThread
else:
    _give_way = ctypes.CDLL(None).sched_yield


class Workers:
    def __init__(self, threads: int) -> None:
        address = -(-_allocate(threads + 2, LINE) // LINE) * LINE
        self.board = Board(address, threads, *map(_address_of, (_acquire, _release, _give_way)))
        self.lead = compiled("board.lead", FLOAT32).entry_point
        self._serve = compiled("board.serve", FLOAT32).entry_point

    def start(self) -> None:
        # At exit, or at the system's limit, no thread starts: the others then empty its lane.
        with suppress(RuntimeError):
            for seat in range(1, self.board.lanes):
                lock = _new_lock()
                _acquire(lock, 1)
                c_void_p.from_address(lane_of(self.board, seat) + LOCK).value = lock
                Thread(None, self._serve, f"nbnorm-{seat}", (self.board, seat), daemon=True).start()


def _address_of(function: Any) -> int:
    return c_size_t.from_buffer(function).value
