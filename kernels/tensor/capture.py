"""Keeps the memory that a captured graph uses for as long as the graph lives.

CuPy's pool does not know of graphs, and would hand such memory out again.
"""

from ctypes import byref, c_int, c_void_p
from threading import Lock
from typing import Any

from .. import locks
from .driver import check, driver

NO_DESTRUCTOR_SYNC = MOVE_TO_GRAPH = 1

# The driver releases an entry's lock, from a thread of its own, once the graph, its copies and
# their launches are all gone.
_HELD: dict[int, list[Any]] = {}
_GUARD = Lock()


def hold_for_graph(stream: int, objects: list[Any]) -> None:
    """`stream` is being captured. What earlier graphs no longer need is let go."""
    cuda, graph, token, lock = driver(), c_void_p(), c_void_p(), locks.taken_lock()
    with _GUARD:
        for ended in [each for each in _HELD if locks.acquire(each, 0)]:
            del _HELD[ended]
            locks.free(ended)
        _HELD[lock] = objects
    status, on_end = c_int(), c_void_p(locks.address_of(locks.release))
    wanted = byref(status), None, byref(graph), None, None
    check(cuda.cuStreamGetCaptureInfo_v2(c_void_p(stream), *wanted))
    check(cuda.cuUserObjectCreate(byref(token), c_void_p(lock), on_end, 1, NO_DESTRUCTOR_SYNC))
    check(cuda.cuGraphRetainUserObject(graph, token, 1, MOVE_TO_GRAPH))
