"""Ctrl-C, which a terminal sends to a command and to all of its child processes."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread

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
