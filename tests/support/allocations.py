"""Lets a test see each allocation of a call, and make it fail."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from nbnorm.kernels.tensor.array import import_cupy
from nbnorm.kernels.tensor.context import NumPyContext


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
        if replay := sys.modules.get("nbnorm.torch.replay"):
            watch(replay, "empty_on_cuda", lambda *_: None)
        if device == "cuda":
            cuda = import_cupy().cuda
            stack.enter_context(cuda.using_allocator(watched(cuda.get_allocator(), int)))
        yield
