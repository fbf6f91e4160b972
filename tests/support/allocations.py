"""Lets a test see each allocation of a call, and make it fail."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest import mock

from nbnorm.devices import host_copy
from nbnorm.kernels.tensor.array import import_cupy
from nbnorm.kernels.tensor.context import NumPyContext
from nbnorm.testing.arrays.transfer import to_host

from . import assert_same_bits, forget_plans


@contextmanager
def before_each_allocation(device, notify):
    """For all that CuPy allocates, and for what nbnorm asks of NumPy and torch.

    `notify` gets the bytes, or None from torch.
    """

    def watched(allocate, size_of):
        def watching(*arguments, **options):
            notify(size_of(*arguments))
            return allocate(*arguments, **options)

        return watching

    def watch(owner, name, size_of):
        stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name), size_of)))

    with ExitStack() as stack:
        watch(NumPyContext, "empty", lambda _, layout: layout.span[1])
        if torch := sys.modules.get("torch"):
            watch(torch, "empty_strided", lambda *_: None)
        if replay := sys.modules.get("nbnorm.torch.ops.replay"):
            watch(replay, "empty_on_cuda", lambda *_: None)
        if device == "cuda":
            cuda = import_cupy().cuda
            stack.enter_context(cuda.using_allocator(watched(cuda.get_allocator(), int)))
        yield


class Attempt(NamedTuple):
    call: Callable  # returns arrays
    state: Callable  # returns the caller's arrays that the call writes


def snapshot(arrays):
    return {
        name: host_copy(array) if hasattr(array, "detach") else to_host(array).copy()
        for name, array in enumerate(arrays)
    }


def assert_survives(device, prepare, compare=assert_same_bits):
    """`prepare` makes a fresh `Attempt`. Each allocation fails in turn, planned and replayed."""
    call, state = prepare()
    expected = snapshot([*call(), *state()])
    for replayed in (False, True):
        for failing in count():
            call, state = prepare()
            before = snapshot(state())
            if not replayed:
                forget_plans()
            try:
                with before_each_allocation(device, partial(fail_at, failing, count())):
                    call()
                break
            except MemoryError:
                changed = snapshot(state())
            assert_same_bits(changed, before)
            compare(snapshot([*call(), *state()]), expected)
        assert failing >= 2


def fail_at(failing, allocations, nbytes):
    if next(allocations) == failing:
        raise MemoryError(f"allocation {failing}, of {nbytes} bytes")
