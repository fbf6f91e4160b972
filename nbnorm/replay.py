"""Makes a repeated call cheap.

Checking and planning a call take several times as long as launching it, and come out the same for
the same shapes, strides, alignments and options. So the first such call leaves a recipe: what it
allocated and what it launched. Later ones allocate the same, and launch with their own addresses.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from .kernels.arrays import Array
from .kernels.forms import Form
from .kernels.gpu.launch import may_cooperate
from .kernels.gpu.packed import Packed
from .kernels.places import Place

MOST_RECIPES = 1024  # for each thread

Key = tuple[Any, ...]


class Recipe(NamedTuple):
    results: list[Form]
    temporaries: list[Form]
    launches: list[tuple[Packed, list[tuple[int, int]]]]
    notes: Any  # whatever else the caller needs, to return what it did the first time

    def follow(self, place: Place, addresses: list[int]) -> tuple[list[Array], list[Array]]:
        """Returns the new results and temporaries, in the order of the first call's."""
        results = [place.empty(form) for form in self.results]
        temporaries = [place.temporary(form) for form in self.temporaries]
        for array in results + temporaries:
            addresses.append(array.address)
        stream = place.stream.ptr
        for launch, found in self.launches:
            launch.start(stream, found, addresses)
        return results, temporaries


class Book(threading.local):
    """A recipe's launches hold their arguments, so threads cannot share one."""

    def __init__(self) -> None:
        self.recipes: dict[Key, Any] = {}

    def enter(self, key: Key, recipe: Any) -> None:
        if len(self.recipes) >= MOST_RECIPES:
            del self.recipes[next(iter(self.recipes))]
        with contextlib.suppress(TypeError, ValueError):  # see `find`
            self.recipes[key] = recipe


_BOOK = Book()


def identify(arrays: Sequence[Array | None], options: Key) -> tuple[Key | None, list[int]]:
    """All that a call's checks and plan depend on, and its arrays' addresses.

    The first two arrays are an input and the output that may be the same. There is no key if any
    others may overlap, since that takes a closer look.
    """
    key, addresses, spans = [options, may_cooperate()], [], []
    for array in arrays:
        if array is None:
            key.append(None)
            continue
        address, form = array.address, array.form
        key.append((form, array.device, address & 15, array.writable))
        addresses.append(address)
        spans.append((address, address + form.span[1]))
    if arrays[1] is not None and spans[0] == spans[1]:
        key.append("in place")
        del spans[0]
    spans.sort()
    reached = 0
    for start, stop in spans:
        if start < reached:
            return None, addresses
        reached = stop
    return tuple(key), addresses


def find(key: Key | None) -> Recipe | None:
    try:
        return None if key is None else _BOOK.recipes.get(key)
    except (TypeError, ValueError):  # an option that cannot be hashed or compared, such as a list
        return None


def keep(
    key: Key | None, place: Place, addresses: list[int], results: list[Array], notes: Any
) -> Recipe | None:
    """Call it inside the place. It keeps a recipe if launches were all that the call did there."""
    if key is None or place.computed or not place.launched:
        return None
    addresses = addresses + [array.address for array in results + place.temporaries]
    recipe = Recipe(
        [array.form for array in results],
        [array.form for array in place.temporaries],
        [(launch, launch.find(addresses)) for launch in place.launched],
        notes,
    )
    _BOOK.enter(key, recipe)
    return recipe
