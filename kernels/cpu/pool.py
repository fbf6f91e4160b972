"""A thread pool that survives a fork and concurrent callers, which Numba's own does not."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any


@cache
def thread_count() -> int:
    chosen = os.environ.get("NBNORM_NUM_THREADS")
    if not chosen:
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return len(usable) if usable else os.cpu_count() or 1
    if not chosen.isdecimal() or int(chosen) < 1:
        raise ValueError(f"NBNORM_NUM_THREADS must be a positive integer, got {chosen!r}")
    return int(chosen)


def run_shared(kernel: Callable[..., None], items: int, threads: int, *arguments: Any) -> None:
    """Call `kernel(first, last, *arguments)` on ranges that together cover `items`."""
    threads = min(threads, items)
    handed_over: list[Future[None]] = []
    own_last = items
    try:
        for share in range(threads - 1, 0, -1):
            first = items * share // threads
            try:
                handed_over.append(_pool().submit(kernel, first, own_last, *arguments))
            except RuntimeError:  # the interpreter is shutting down, so this thread does the rest
                break
            own_last = first
        kernel(0, own_last, *arguments)
    finally:
        if handed_over:  # even when interrupted: the workers hold bare addresses
            wait(handed_over)
    for future in handed_over:
        future.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(thread_count() - 1, 1), thread_name_prefix="nbnorm")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
