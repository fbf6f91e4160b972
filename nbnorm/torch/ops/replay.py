"""Writes the function that checks a call's arguments against a plan, allocates and launches.

It is straight-line code, since a loop over the tensors would cost as much as their checks. For a
tensor, an absent one and one allocation, it is:

    def replay(arguments):
        t0, t1 = arguments
        if not (t0 is not None and t1 is None and fits(t0)): return None
        a0, s0 = t0.data_ptr(), t0.untyped_storage()
        if a0 & 15 != misalignment0 or a0 - s0.data_ptr() + reach0 > len(s0): return None
        stream, starts = current_stream(device), launches
        r0 = empty_on_cuda(shape0, strides0, dtype0)
        addresses = [a0, r0.data_ptr()]
        for start in starts: start(stream, addresses)
        return r0, metadata
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from ...kernels.pipeline.runner import Executable
from ...kernels.tensor.context import element_strides
from .._private import current_stream, empty_on_cuda, tensor_guard  # noqa: F401 (replays use them)
from .layouts import bytes_needed
from .workspaces import cleared_workspace, is_clearing, workspaces_of

# In the plan's order: a tensor, None for an absent one, or the address of one that we allocated
# and nobody else can change.
Arguments = tuple[Any, ...]
Kind = Literal["tensor", "absent", "address"]
Replay = Callable[[Arguments], tuple[Any, ...] | None]


def replay_of(
    executable: Executable, arguments: Arguments, device: int, names: Sequence[str], metadata: Any
) -> Replay:
    """A function of arguments like these. For any others it does nothing, and returns None.

    It returns the allocations that `names` lists, with None for any that the plan does not make,
    and then `metadata`.
    """
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    constants = [tensor_guard(tensors), device, executable.steps, metadata]
    for tensor in tensors:
        reach = bytes_needed(tensor) - tensor.storage_offset() * tensor.itemsize
        constants += tensor.data_ptr() & 15, reach
    allocations = executable.plan.allocations
    for _, layout, _ in allocations:
        constants += layout.shape, tuple(element_strides(layout)), getattr(torch, layout.dtype.name)
    places = {allocation.name: place for place, allocation in enumerate(allocations)}
    if (cleared := cleared_workspace(executable.plan)) is not None:
        pairs = zip(executable.plan.steps, executable.steps, strict=True)
        rest = [start for step, start in pairs if not is_clearing(step)]
        constants += workspaces_of(device).take, rest
    kinds = tuple(map(_kind, arguments))
    return _binder(kinds, len(allocations), cleared, tuple(map(places.get, names)))(*constants)


def _kind(argument: Any) -> Kind:
    return "absent" if argument is None else "address" if type(argument) is int else "tensor"


@lru_cache(maxsize=256)
def _binder(
    kinds: tuple[Kind, ...], allocations: int, cleared: int | None, returned: tuple[int | None, ...]
) -> Callable[..., Replay]:
    """A function from a plan's constants to its replay, so that a new shape compiles nothing."""
    constants = ["fits", "device", "launches", "metadata"]
    tests, tensors, addresses = [], [], []
    steps: list[str] = []
    for i, kind in enumerate(kinds):
        if kind == "address":
            addresses.append(f"t{i}")
        elif kind == "tensor":
            constants += f"misalignment{i}", f"reach{i}"
            tests.append(f"t{i} is not None")
            tensors.append(f"t{i}")
            # Offloaders free storage. `storage_offset` is slower than the two addresses.
            freed = f"a{i} - s{i}.data_ptr() + reach{i} > len(s{i})"
            steps += (
                f"a{i}, s{i} = t{i}.data_ptr(), t{i}.untyped_storage()",
                f"if a{i} & 15 != misalignment{i} or {freed}: return None",
            )
            addresses.append(f"a{i}")
        else:
            tests.append(f"t{i} is None")
    steps.append("stream, starts = current_stream(device), launches")
    for i in range(allocations):
        constants += f"shape{i}", f"strides{i}", f"dtype{i}"
        allocate = f"r{i} = empty_on_cuda(shape{i}, strides{i}, dtype{i})"
        if i == cleared:
            steps += (
                f"if stream: {allocate}; workspace = r{i}.data_ptr()",
                f"else: (r{i}, workspace), starts = take_cleared(*shape{i}), without_clearing",
            )
            addresses.append("workspace")
        else:
            steps.append(allocate)
            addresses.append(f"r{i}.data_ptr()")
    if cleared is not None:
        constants += "take_cleared", "without_clearing"
    results = ["None" if place is None else f"r{place}" for place in returned]
    body = [
        f"{''.join(f't{i}, ' for i in range(len(kinds)))}= arguments",
        f"if not ({' and '.join(tests)} and fits({', '.join(tensors)})): return None",
        *steps,
        f"addresses = [{', '.join(addresses)}]",
        "for start in starts: start(stream, addresses)",
        f"return {', '.join(results)}, metadata",
    ]
    lines = [f"def bind({', '.join(constants)}):", " def replay(arguments):"]
    lines += *(f"  {line}" for line in body), " return replay"
    defined: dict[str, Any] = {}
    exec(compile("\n".join(lines), "<replay>", "exec"), globals(), defined)
    return defined["bind"]
