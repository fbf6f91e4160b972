"""Runs one forward to see which layers it calls, and how, and then puts everything back."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from ._private import is_lazy, tables_of

# For each layer that ran on our kernels, what it was fused with: "add+relu", say, or "".
# None for one that ran torch's code.
Calls = dict[nn.Module, str | None]


def dry_run(model: nn.Module, layers: Iterable[nn.Module], *args: Any, **kwargs: Any) -> Calls:
    """The first call of each of these layers."""
    if lazy := [name for name, module in model.named_modules() if is_lazy(module)]:
        raise ValueError(f"a forward would initialise the lazy {lazy[0]!r}; run the model first")
    by_id = {id(layer): layer for layer in layers}
    calls: Calls = {}

    # A hook on a layer would stop its fusion, and a profiler is not noticed.
    def watch(frame: FrameType, event: str, result: Any) -> None:
        name = frame.f_code.co_name
        if event != "return" or name not in ("forward", "_on_our_kernels", "_synchronised"):
            return
        seen = frame.f_locals
        if (layer := by_id.get(id(seen.get("self")))) is None or result is None:
            return
        fused = None if seen.get("residual") is None else "add", seen.get("activation")
        calls.setdefault(layer, None if name == "forward" else "+".join(filter(None, fused)))

    with _restoring(model), torch.compiler.set_stance("force_eager"):
        profiler = sys.getprofile()
        sys.setprofile(watch)
        try:
            model(*args, **kwargs)
        finally:
            sys.setprofile(profiler)
    return calls


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """The modules' attributes, their tensors' values, and each random number generator."""
    tensors = [*model.parameters(), *model.buffers()]
    values = [tensor.detach().clone() for tensor in tensors]
    tables = [(table, dict(table)) for module in model.modules() for table in tables_of(module)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for tensor, value in zip(tensors, values, strict=True):
            # By `data`, so that a graph which saved the tensor stays valid.
            if tensor.shape != value.shape or tensor.layout is not torch.strided:
                tensor.data = value
            elif not torch.equal(tensor, value):
                tensor.data.copy_(value)
