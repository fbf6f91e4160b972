"""Standard output and standard error, on which a failed write is a UsageError."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from .errors import UsageError


@contextmanager
def checked_streams() -> Iterator[None]:
    """An OSError would not do: argparse drops it, and Rich turns a broken pipe into status 1."""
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
