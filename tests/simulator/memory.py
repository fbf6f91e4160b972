"""Global memory: the host arrays of one call, by address."""

import ctypes

import numpy as np


class Fault(AssertionError):
    pass


class Memory:
    def __init__(self, read, written):
        self._readable = [_region(array) for array in read + written if array is not None]
        self._writable = [_region(array) for array in written if array is not None]

    def load(self, address, dtype, count):
        return _find(self._readable, "load", address, dtype, count)

    def store(self, address, values):
        _find(self._writable, "store", address, values.dtype, values.size)[:] = values

    def fill(self, address, nbytes, byte):
        self.store(address, np.full(nbytes, byte, np.uint8))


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
            return data[address - start : address - start + nbytes].view(dtype)
    raise Fault(f"{access} of {nbytes} bytes at {address:#x} is outside what it may touch")
