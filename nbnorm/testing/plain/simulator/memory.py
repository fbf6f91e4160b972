"""Arrays that check their bounds, and that each access is ordered with those of other threads."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ..findings import Fault, Line, NotSimulated

WARP = 32
NO_MEETINGS = (0,) * WARP


class Moment(NamedTuple):
    """A thread, between two of its barriers."""

    block: int
    thread: int
    barriers: int  # that its block has passed
    meetings: tuple[int, ...]  # for each lane of its warp, how many of that one's it knows of

    def follows(self, earlier: "Moment") -> bool:
        if self.block != earlier.block:
            return False
        if self.thread == earlier.thread or self.barriers != earlier.barriers:
            return True
        warp, lane = divmod(earlier.thread, WARP)
        return warp == self.thread // WARP and self.meetings[lane] > earlier.meetings[lane]

    def __str__(self) -> str:
        return f"thread {self.thread} of block {self.block}"


START = Moment(0, 0, 0, NO_MEETINGS)


class Access(NamedTuple):
    moment: Moment
    file: str
    number: int


@dataclass
class Watch:
    """What all the arrays of a launch share."""

    now: Moment = START
    undefined: str = ""  # the first use of garbage, which may explain a wrong result
    undefined_at: Line | None = None
    has_atomics: bool = False

    def note_undefined(self, what: str, frame: FrameType) -> None:
        if not self.undefined:
            self.undefined = f"{self.now} {what}"
            self.undefined_at = Line(frame.f_code.co_filename, frame.f_lineno)


class Cell:
    """One element, and its last accesses. Two readers will do, since one is another thread."""

    __slots__ = "atomic", "index", "is_set", "other_read", "read", "value", "write"

    def __init__(self, index: int, value: Any, is_set: bool) -> None:
        self.index, self.value, self.is_set = index, value, is_set
        self.write: Access | None = None
        self.read: Access | None = None
        self.other_read: Access | None = None
        self.atomic: Access | None = None


class Memory(NamedTuple):
    """A whole array, of which an `Array` is a view."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    cast: Callable[[Any], Any]
    writable: bool
    watch: Watch

    def element(self, cell: Cell) -> str:
        return f"{self.name}{list(map(int, np.unravel_index(cell.index, self.shape)))}"

    def filled_with(self, values: Any, is_set: bool) -> "Array":
        cells = np.empty(len(values), object)
        cells[:] = [Cell(index, value, is_set) for index, value in enumerate(values)]
        return Array(self, cells.reshape(self.shape))


class Array:
    def __init__(self, memory: Memory, cells: Any) -> None:
        self._memory, self._cells = memory, cells
        self.shape, self.size, self.ndim = cells.shape, cells.size, cells.ndim
        self.dtype = memory.dtype

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Any]:
        for cell in self._cells:
            yield self._load(cell, sys._getframe(1))

    def __getitem__(self, key: Any) -> Any:
        try:
            cell = self._cells[key]
        except IndexError as error:
            raise self._outside("reads", key, error) from None
        return self._load(cell, sys._getframe(1))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Array):
            raise NotSimulated("it assigns an array to a slice")
        value = self._memory.cast(value)
        for cell in self._writable(key):
            # Many threads may store one value, as when each writes the block's total.
            if not (cell.is_set and _same(value, cell.value)):
                self._require_order("writes", cell, cell.write, cell.atomic, cell.read)
                self._require_order("writes", cell, cell.other_read)
                cell.write = self._access(sys._getframe(1))
                cell.value, cell.is_set = value, True
            elif cell.write and not self._memory.watch.now.follows(cell.write.moment):
                cell.write = self._access(sys._getframe(1))  # this thread may now read it back

    def __getattr__(self, name: str) -> Any:
        if hasattr(np.ndarray, name):
            raise NotSimulated(f"it uses an array's {name}")
        raise AttributeError(f"an array has no attribute {name!r}")

    @property
    def flat(self) -> "Array":
        return self.ravel()

    def ravel(self) -> "Array":
        return self.reshape(-1)

    def reshape(self, *shape: Any) -> "Array":
        return Array(self._memory, self._cells.reshape(*shape))

    def update(self, key: Any, change: Callable[[Any], Any], frame: FrameType) -> Any:
        """Atomically. Returns the old value."""
        (cell,), watch = self._writable(key), self._memory.watch
        self._require_order("updates", cell, cell.write, cell.read, cell.other_read)
        if not cell.is_set:
            watch.note_undefined(f"updates {self._memory.element(cell)} before it is set", frame)
        old, cell.atomic, watch.has_atomics = cell.value, self._access(frame), True
        cell.value, cell.is_set = self._memory.cast(change(old)), True
        return old

    def values(self) -> Any:
        return np.array([cell.value for cell in self._cells.flat], self.dtype).reshape(self.shape)

    def _load(self, cell: Any, frame: FrameType) -> Any:
        if type(cell) is not Cell:
            return Array(self._memory, cell)
        if self._memory.writable:
            self._require_order("reads", cell, cell.write, cell.atomic)
            if not cell.is_set:
                what = f"reads {self._memory.element(cell)} before it is set"
                self._memory.watch.note_undefined(what, frame)
            access = self._access(frame)
            if cell.read and not access.moment.follows(cell.read.moment):
                cell.other_read = cell.read
            cell.read = access
        return cell.value

    def _writable(self, key: Any) -> Any:
        try:
            cells = self._cells[key]
        except IndexError as error:
            raise self._outside("writes", key, error) from None
        if not self._memory.writable:
            name, now = self._memory.name, self._memory.watch.now
            raise Fault("memory", f"{now} writes to {name}, which is an input")
        return (cells,) if type(cells) is Cell else cells.flat

    def _access(self, frame: FrameType) -> Access:
        return Access(self._memory.watch.now, frame.f_code.co_filename, frame.f_lineno)

    def _require_order(self, verb: str, cell: Cell, *accesses: Access | None) -> None:
        now = self._memory.watch.now
        for earlier in accesses:
            if earlier and earlier.moment is not now and not now.follows(earlier.moment):
                did = "writes" if earlier is cell.write or earlier is cell.atomic else "reads"
                together = now.block == earlier.moment.block
                why = "with no barrier between" if together else "and nothing orders two blocks"
                raise Fault(
                    "race",
                    f"{now} {verb} {self._memory.element(cell)}, which {earlier.moment} {did} at "
                    f"{Line(earlier.file, earlier.number)}, {why}",
                )

    def _outside(self, verb: str, key: Any, error: IndexError) -> Exception:
        if "out of bounds" not in str(error):
            return error
        memory, parts = self._memory, key if isinstance(key, tuple) else (key,)
        index = ", ".join(":" if isinstance(part, slice) else str(part) for part in parts)
        what = memory.name if self.shape == memory.shape else f"a view of {memory.name}"
        detail = f"{memory.watch.now} {verb} [{index}] of {what}, whose shape is {self.shape}"
        return Fault("memory", detail)


def _same(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))
