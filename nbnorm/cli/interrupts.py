"""Ctrl-C, which a terminal sends to a command and to all of its child processes."""

import signal
import sys
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer, current_thread, main_thread
from typing import Any

INTERRUPTED = 130  # the exit status


@contextmanager
def children_ignore_ctrl_c() -> Iterator[None]:
    """Processes that start inside inherit this, and so print no traceback while they import."""
    if current_thread() is not main_thread():  # no other may set a handler
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def ctrl_c_is_never_lost() -> Iterator[None]:
    """Python drops an exception in a garbage collector's callback, and Hypothesis has one."""
    previous, timers = sys.unraisablehook, []

    def hook(dropped: Any) -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            previous(dropped)
            return
        timers.append(timer := Timer(0.05, interrupt_main))  # raised here, it is dropped again
        timer.start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
        for timer in timers:
            timer.cancel()
