"""Global memory: the host arrays of one call, by address."""

import ctypes

import numpy as np


class Fault(AssertionError):
    pass


class Memory:
    def __init__(self, read, written):
        self._readable = [_region(array) for array in read + written if array is not None]
        self._writable = [_region(array) for array in written if array is not None]
        # Regions, by their start. Whatever came before the call may have written any of them.
        self._stored, self._stored_before = set(), {region[0] for region in self._readable}
        self._launches = 0
        self.unordered = False  # the running thread has not awaited the earlier launches

    def begin_launch(self):
        if self._launches:
            self._stored_before = set(self._stored)
        self._launches += 1

    def load(self, address, dtype, count):
        return self._access(self._readable, "load", address, dtype, count)[1]

    def store(self, address, values):
        start, target = self._access(self._writable, "store", address, values.dtype, values.size)
        target[:] = values
        self._stored.add(start)

    def poison(self, address, nbytes):
        """With enormous floats, where zeros might pass for right."""
        _find(self._writable, "store", address, np.dtype(np.uint8), nbytes)[1][:] = 0x7F

    def _access(self, regions, access, address, dtype, count):
        start, values = _find(regions, access, address, dtype, count)
        if self.unordered and start in self._stored_before:
            raise Fault(f"{access} at {address:#x} races with an earlier launch")
        return start, values


def _region(array):
    nbytes = array.form.span[1]
    data = np.frombuffer((ctypes.c_uint8 * nbytes).from_address(array.address), np.uint8)
    return array.address, array.address + nbytes, data


def _find(regions, access, address, dtype, count):
    nbytes = count * dtype.itemsize
    if dtype.itemsize > 1 and address % min(nbytes, 16):
        raise Fault(f"misaligned {access} of {nbytes} bytes at {address:#x}")
    for start, stop, data in regions:
        if start <= address and address + nbytes <= stop:
            return start, data[address - start : address - start + nbytes].view(dtype)
    raise Fault(f"{access} of {nbytes} bytes at {address:#x} is outside what it may touch")
