"""Arrays whose owner knows nothing of the stream that a call works on.

The owner may still be writing one on a stream of its own, and may reuse its memory as soon as the
caller drops it, while our kernels are still queued.
"""

from threading import Lock
from typing import Any

from .array import Array, import_cupy

LEGACY_STREAMS = 0, 1  # the handles of the default stream, which cannot be captured

_IN_USE: list[tuple[Any, list[Array]]] = []  # each until its event has passed
_GUARD = Lock()


def acquire(arrays: list[Array], stream: Any) -> None:
    """Make `stream` wait for the exporters' streams."""
    for theirs in _other_streams(arrays, stream):
        stream.wait_event(_event_on(theirs))


def release(arrays: list[Array], stream: Any) -> None:
    """Make the exporters' streams wait for `stream`, and keep the arrays until it gets here."""
    done = _event_on(stream)
    for theirs in _other_streams(arrays, stream):
        theirs.wait_event(done)
    if not is_capturing(stream):  # a graph's arguments are the caller's to keep
        with _GUARD:
            _IN_USE.append((done, arrays))


def drop_finished(stream: Any) -> None:
    if _IN_USE and not is_capturing(stream):  # asking about an event would end a capture
        with _GUARD:
            # Stopping at the first that is pending keeps a long queue cheap.
            finished = next((i for i, (e, _) in enumerate(_IN_USE) if not e.done), len(_IN_USE))
            dropped = _IN_USE[:finished]
            del _IN_USE[:finished]
        dropped.clear()  # outside the lock, since this runs the owners' code


def is_capturing(stream: Any) -> bool:
    return stream.ptr not in LEGACY_STREAMS and bool(stream.is_capturing())


def _other_streams(arrays: list[Array], ours: Any) -> list[Any]:
    """A captured stream can only be ordered with another that is."""
    streams = {array.stream.ptr: array.stream for array in arrays if array.stream is not None}
    streams.pop(ours.ptr, None)
    return [theirs for theirs in streams.values() if is_capturing(theirs) == is_capturing(ours)]


def _event_on(stream: Any) -> Any:
    return stream.record(import_cupy().cuda.Event(disable_timing=True))
