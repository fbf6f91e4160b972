"""A thread pool that survives a fork and concurrent callers, which Numba's own does not."""

from __future__ import annotations

import os
from functools import cache
from typing import TYPE_CHECKING, Any

from ...jit.fork_lock import uninterrupted

if TYPE_CHECKING:
    from .trampoline import Entry
    from .workers import Workers

_WORKERS: dict[int, Workers] = {}
_ENTRIES: dict[Any, Entry] = {}


@cache
def thread_count() -> int:
    chosen = os.environ.get("NBNORM_NUM_THREADS")
    if not chosen:
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return len(usable) if usable else os.cpu_count() or 1
    if not chosen.isdecimal() or int(chosen) < 1:
        raise ValueError(f"NBNORM_NUM_THREADS must be a positive integer, got {chosen!r}")
    return int(chosen)


def run_shared(kernel: Any, count: int, grain: int, threads: int, *arguments: Any) -> None:
    """Call `kernel(first, last, *arguments)` on ranges of `grain` that together cover `count`.

    The sharing is one native call, so no interrupt can end it while workers hold bare addresses.
    """
    if threads == 1 or count <= grain:
        kernel.entry_point(0, count, *arguments)
        return
    workers, entry = _workers(threads), _entry(kernel)
    packed = entry.pack(arguments)
    workers.lead(workers.queue, entry.address, packed.buffer_info()[0], count, grain)


def _workers(threads: int) -> Workers:
    return _WORKERS.get(threads) or uninterrupted(_start_workers, threads)


def _start_workers(threads: int) -> Workers:
    from .workers import Workers  # it imports Numba, which `thread_count` can do without

    if threads not in _WORKERS:  # unless another caller was quicker
        _WORKERS[threads] = Workers(threads)
        _WORKERS[threads].start()
    return _WORKERS[threads]


def _entry(kernel: Any) -> Entry:
    return _ENTRIES.get(kernel.entry_point) or uninterrupted(_compile_entry, kernel)


def _compile_entry(kernel: Any) -> Entry:
    from .trampoline import Entry

    return _ENTRIES.setdefault(kernel.entry_point, Entry(kernel))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_WORKERS.clear)
