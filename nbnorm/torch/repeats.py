"""`nbnorm.replay` in torch's own terms, since a network pays for each microsecond many times.

A call whose tensors look like an earlier one's goes straight to that one's allocations and
launches. Like torch's batch norm, it does not look for overlap between its arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.gpu.launch import may_cooperate
from ..kernels.places import element_strides
from ..replay import Book, Key, Recipe

_BOOK = Book()


class Repeat:
    """A recipe for the current device."""

    def __init__(self, recipe: Recipe) -> None:
        self.notes, self._launches = recipe.notes, recipe.launches
        self._device = torch.cuda.current_device()
        self._forms = [
            (form.shape, tuple(element_strides(form)), getattr(torch, form.dtype.name))
            for form in recipe.results + recipe.temporaries
        ]
        # What Inductor's code calls: the public spellings take three times as long.
        self._empty = torch._C._dynamo.guards._empty_strided_cuda
        self._stream = torch._C._cuda_getCurrentRawStream

    def run(self, addresses: list[int]) -> list[Tensor]:
        """Returns the new results, then the temporaries."""
        empty, made = self._empty, []
        for form in self._forms:
            made.append(tensor := empty(*form))
            addresses.append(tensor.data_ptr())
        stream = self._stream(self._device)
        for launch, found in self._launches:
            launch.start(stream, found, addresses)
        return made


def identify(tensors: tuple[Any, ...], options: Any) -> tuple[Key | None, list[int]]:
    """The key and the addresses, given the tensors in the order of `replay.identify`'s arrays."""
    addresses: list[int] = []
    try:
        if not tensors[0].is_cuda:
            return None, addresses
        key = [options, torch._C._cuda_getDevice(), may_cooperate()]
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                continue
            addresses.append(address := tensor.data_ptr())
            key += (
                type(tensor),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.get_device(),
                tensor.requires_grad,
                tensor.is_neg(),
                address & 15 if address else None,
            )
    except (AttributeError, RuntimeError):  # not a tensor, or one without plain memory
        return None, addresses
    return tuple(key), addresses


def find(key: Key | None) -> Repeat | None:
    return _BOOK.recipes.get(key)  # type: ignore[arg-type]


def keep(key: Key | None, recipe: Recipe | None, x: Tensor) -> None:
    if key is not None and recipe is not None and x.get_device() == torch.cuda.current_device():
        _BOOK.enter(key, Repeat(recipe))
