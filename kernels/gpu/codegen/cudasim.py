"""The intrinsics of the public device functions, for NUMBA_ENABLE_CUDASIM=1.

Numba's simulator runs each CUDA thread as a Python thread, one block at a time. It has no shuffle.
"""

import sys
from threading import Barrier, current_thread
from typing import Any

from ..block.intrinsics import WARP


class _Cuda:
    """`numba.cuda` as the running thread sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(current_thread(), name)


def _of_block(key: Any, new: Any) -> Any:
    """The first thread to ask gives the block its value."""
    thread: Any = current_thread()
    return vars(thread._manager).setdefault("nbnorm", {}).setdefault(key, new)


def _shared(length: int, like: Any) -> list[Any]:
    caller = sys._getframe(1)
    return _of_block((caller.f_code, caller.f_lasti), [like] * length)


def _shuffle_down(record: Any, distance: int) -> Any:
    thread: Any = current_thread()
    warp, lane = divmod(thread.thread_id, WARP)
    records, barrier = _of_block(warp, ([None] * WARP, Barrier(WARP)))
    records[lane] = record
    barrier.wait()
    result = records[lane + distance] if lane + distance < WARP else record
    barrier.wait()
    return result


BINDINGS = {
    "cuda": _Cuda(),
    "shared": _shared,
    "shuffle_down": _shuffle_down,
    "i32": int,
    "fast_div": lambda a, b: a / b if b else a,  # two empty sets merge as 0 / 0, which is discarded
}
