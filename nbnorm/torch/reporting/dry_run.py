"""Runs one forward to see which layers it calls, and how, and then puts everything back."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._private import CALL_IMPLEMENTATION, is_lazy
from ..eligibility import kind_of
from ..patterns import fusion_name


class Run(NamedTuple):
    """What a layer's call ran on."""

    ours: bool
    detail: str  # what it was fused with, or else why it was left to torch, if the layer said


def dry_run(
    model: nn.Module, layers: Iterable[nn.Module], call: Callable[[], Any]
) -> dict[Any, Run]:
    """For each of the layers that `call` calls, the first run on our kernels, or else the last."""
    if lazy := [name for name, module in model.named_modules() if is_lazy(module)]:
        raise ValueError(f"a forward would initialise the lazy {lazy[0]!r}; run the model first")
    runs: dict[Any, Run] = {}

    def called(layer: nn.Module, method: Any, *args: Any, **kwargs: Any) -> Any:
        runs.setdefault(layer, Run(False, ""))
        return method(*args, **kwargs)

    def tried(layer: nn.Module, method: Any, x: Any, **fused: Any) -> Any:
        y = method(x, **fused)
        if not (layer in runs and runs[layer].ours):
            name = fusion_name(fused.get("residual") is not None, fused.get("activation"))
            runs[layer] = Run(False, y) if isinstance(y, str) else Run(True, name)
        return y

    def intercepted(layer: nn.Module, method: Any, x: Any, mode: Any, *finish: Any) -> Any:
        y = method(x, mode, *finish)
        name = fusion_name(mode.residual is not None, mode.activation.name) * mode.fused
        if not runs[layer].ours:
            runs[layer] = Run(False, mode.reason) if mode.reason else Run(True, name)
        return y

    # A hook on a layer would stop its fusion, so its own methods are wrapped.
    spies: Any = {"_on_our_kernels": tried, "_intercepted": intercepted}
    spies[CALL_IMPLEMENTATION] = called
    with restoring(model), ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for layer in layers:
            for name in filter(partial(hasattr, layer), spies):
                vars(layer)[name] = _Spy(spies[name], layer, getattr(layer, name))
                undo.callback(vars(layer).pop, name)
        call()
    return runs


class _Spy(partial[Any]):
    """It is false, so that fusion does not take it for a user's override."""

    def __bool__(self) -> bool:
        return False


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """The modules' attributes, what those contain, and each random number generator."""
    with ExitStack() as undo:  # it takes every step, even if one of them fails
        gpus = set()
        for each in _contents(model, set()):
            if isinstance(each, list | dict | set | deque):
                undo.callback(_refill, each, _entries(each))
            elif isinstance(each, Tensor) and not each.is_meta:
                gpus |= {each.get_device()} if each.is_cuda else set()
                undo.callback(_rewrite, each, each.detach().clone())
        with keeping_random_state(gpus):
            yield


@contextmanager
def keeping_random_state(gpus: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo, torch.random.fork_rng(gpus, device_type="cuda"):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """The value, and all that it leads to through modules and containers."""
    if id(value) not in seen:
        seen.add(id(value))
        yield value
        if isinstance(value, nn.Module):
            yield from _contents(vars(value), seen)
        elif isinstance(value, list | tuple | dict | set | deque):
            for item in value.values() if isinstance(value, dict) else value:
                yield from _contents(item, seen)


def _entries(container: Any) -> list[Any]:
    """Of a dict, each key and then its value."""
    return list(chain(*container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, entries: list[Any]) -> None:
    if len(now := _entries(container)) == len(entries) and all(map(is_, now, entries)):
        return
    if isinstance(container, dict):
        for key in list(container):  # `clear` would take a fused module's forward too
            del container[key]
        container.update(dict(zip(entries[::2], entries[1::2], strict=True)))
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(entries)


def _rewrite(tensor: Tensor, value: Tensor) -> None:
    """By `data`, so that a graph which saved the tensor stays valid."""
    with torch.inference_mode(tensor.is_inference()):
        if tensor.layout is not torch.strided or kind_of(tensor) != kind_of(value):
            tensor.data = value
        elif not ((tensor == value) | (value != value)).all():
            tensor.data.copy_(value)
