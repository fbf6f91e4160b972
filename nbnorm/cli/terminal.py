"""How a command meets its terminal: errors, progress, the standard streams and Ctrl-C."""

import os
import signal
import sys
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from threading import Timer, current_thread, main_thread
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

INTERRUPTED = 130  # the exit status after Ctrl-C


class UsageError(Exception):
    """The command cannot be carried out. Its message is for the user, and needs no traceback."""


def progress_bar() -> Progress:
    """On standard error, so that standard output holds only results."""
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    return Progress(*columns, console=Console(stderr=True))


@contextmanager
def checked_streams() -> Iterator[None]:
    """Inside, a failed write to standard output or standard error is a UsageError.

    An OSError would not do: argparse drops it, and Rich turns a broken pipe into status 1.
    """
    if sys.stdout is None:
        raise UsageError("cannot write to standard output: it is closed")
    output: Any = CheckedStream(sys.stdout, "standard output")
    errors: Any = sys.stderr and CheckedStream(sys.stderr, "standard error")
    with redirect_stdout(output), redirect_stderr(errors):
        yield


class CheckedStream:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except (OSError, UnicodeEncodeError) as error:
            # Python flushes again at exit, and a failure there would set the status to 120.
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())
            raise UsageError(f"cannot write to {self._name}: {error}") from error
        return len(text)


@contextmanager
def children_ignore_ctrl_c() -> Iterator[None]:
    """A terminal signals child processes too, which would print a traceback while they import."""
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
