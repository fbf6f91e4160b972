"""Huge pages for fresh outputs, which otherwise cost more in page faults than in arithmetic."""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

MADV_HUGEPAGE = 14  # Python built against old headers has no mmap.MADV_HUGEPAGE
LEAST_BYTES = 4 << 20  # NumPy gives the same advice for its own arrays, from this size


def advise_huge_pages(address: int, nbytes: int) -> None:
    """It is only advice, so a system that refuses it is no error."""
    if sys.platform == "linux" and nbytes >= LEAST_BYTES:
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, nbytes - skipped, MADV_HUGEPAGE)


@cache
def _madvise() -> Any:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return kind(("madvise", ctypes.CDLL(None)))
