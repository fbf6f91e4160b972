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
from ._private import current_device, current_stream, empty_on_cuda, tensor_guard
from .dispatch import has_memory, span_of

MOST_ALIKE = 8  # repeats under one key: they differ in dtypes, strides, autocast and the like

_BOOK = Book()


class Repeat:
    """A recipe, for tensors like these on the current device."""

    def __init__(self, recipe: Recipe, tensors: list[Tensor]) -> None:
        self.notes, self._launches = recipe.notes, recipe.launches
        self.fits, self.spans = tensor_guard(tensors), list(map(span_of, tensors))
        self.alignments = [tensor.data_ptr() & 15 for tensor in tensors]
        self._device = torch.cuda.current_device()
        self._forms = [
            (form.shape, tuple(element_strides(form)), getattr(torch, form.dtype.name))
            for form in recipe.results + recipe.temporaries
        ]

    def run(self, addresses: list[int]) -> list[Tensor]:
        """Returns the new results, then the temporaries."""
        made = []
        for form in self._forms:
            made.append(tensor := empty_on_cuda(*form))
            addresses.append(tensor.data_ptr())
        stream = current_stream(self._device)
        for launch, found in self._launches:
            launch.start(stream, found, addresses)
        return made


def find(tensors: tuple[Any, ...], options: Any) -> tuple[Repeat, list[int]] | None:
    """A repeat and its addresses, given the tensors in the order of the recipe's arrays."""
    if not _BOOK.recipes:  # so CUDA is not started here
        return None
    present = [tensor for tensor in tensors if tensor is not None]
    try:
        repeats = _BOOK.recipes.get(_key(tensors, options), ())
    except (AttributeError, RuntimeError):  # it has no shape: the slow way reports that
        return None
    for repeat in repeats:
        if repeat.fits(*present) and all(map(has_memory, present, repeat.spans)):
            addresses = [tensor.data_ptr() for tensor in present]
            if [address & 15 for address in addresses] == repeat.alignments:
                return repeat, addresses
    return None


def keep(tensors: tuple[Any, ...], options: Any, recipe: Recipe | None) -> None:
    """Call it where `find` was called: autocast and the like are part of what must fit."""
    if recipe is not None and tensors[0].get_device() == torch.cuda.current_device():
        key = _key(tensors, options)
        repeat = Repeat(recipe, [tensor for tensor in tensors if tensor is not None])
        _BOOK.enter(key, (repeat, *_BOOK.recipes.get(key, ()))[:MOST_ALIKE])


def _key(tensors: tuple[Any, ...], options: Any) -> Key:
    modes = may_cooperate(), torch.is_inference_mode_enabled()
    return options, tensors[0].shape, current_device(), modes, *map(type, tensors)
