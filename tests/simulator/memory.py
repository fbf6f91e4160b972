"""Global memory: the host arrays of one call, by address."""

import ctypes

import numpy as np


class Fault(AssertionError):
    pass


class Memory:
    def map(self, place, read, written, scratch):
        """A host call, at the start of each run of a plan."""
        self._readable = [_region(array) for array in read + written if array.layout.size]
        self._writable = [_region(array) for array in written if array.layout.size]
        self.unordered = False  # the running thread has not awaited the earlier launches
        for array in scratch:
            self.poison(array.address, array.layout.size)

    def load(self, address, dtype, count):
        return self._find(self._readable, "load", address, dtype, count)

    def store(self, address, values):
        self._find(self._writable, "store", address, values.dtype, values.size)[:] = values

    def poison(self, address, nbytes):
        """With enormous floats, where zeros might pass for right."""
        self.store(address, np.full(nbytes, 0x7F, np.uint8))

    def _find(self, regions, access, address, dtype, count):
        nbytes = count * dtype.itemsize
        if self.unordered:
            raise Fault(f"{access} at {address:#x} races with an earlier launch")
        if dtype.itemsize > 1 and address % min(nbytes, 16):
            raise Fault(f"misaligned {access} of {nbytes} bytes at {address:#x}")
        for start, stop, data in regions:
            if start <= address and address + nbytes <= stop:
                return data[address - start : address - start + nbytes].view(dtype)
        raise Fault(f"{access} of {nbytes} bytes at {address:#x} is outside what it may touch")


def _region(array):
    start, stop = (array.address + end for end in array.layout.span)
    data = np.frombuffer((ctypes.c_uint8 * (stop - start)).from_address(start), np.uint8)
    return start, stop, data
