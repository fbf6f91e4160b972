"""Keeps a fork or a Ctrl-C from landing inside a slow import or a compilation.

A forked child would inherit their locks without the thread that holds them, and wait for ever.
An interrupt would leave Numba or CuPy half imported, which no second import repairs.
"""

# Its own hook must be older than ours, so that it runs later: Numba logs while it compiles.
import logging  # noqa: F401
import os
from collections.abc import Callable
from queue import SimpleQueue
from threading import RLock, Thread, current_thread, main_thread
from typing import Any, TypeVar

T = TypeVar("T")

_FORKS_WAIT = RLock()


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, which runs to its end even if the caller is interrupted.

    Calls take turns, and may be nested. They may run on another thread, so they must not depend
    on the current CUDA device or stream.
    """
    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def work() -> None:
        try:
            with _FORKS_WAIT:
                outcomes.put((function(*arguments), None))
        except BaseException as error:
            outcomes.put((None, error))

    # Python runs signal handlers on the main thread only.
    if current_thread() is not main_thread() or not _started(work):
        with _FORKS_WAIT:
            return function(*arguments)
    result, error = outcomes.get()
    try:
        if error is not None:
            raise error
        return result
    finally:
        del error  # or its traceback would tie the callers' frames, and their tensors, in a cycle


def _started(work: Callable[[], None]) -> bool:
    """No thread starts at exit, or at the system's limit."""
    try:
        Thread(target=work, name="nbnorm-compiler").start()
    except RuntimeError:
        return False
    return True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_FORKS_WAIT.acquire,
        after_in_parent=_FORKS_WAIT.release,
        after_in_child=_FORKS_WAIT.release,
    )
