"""A launch plan: what a call allocates and launches, as data with no addresses in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from ..dtypes import BYTE
from ..tensor.array import Array
from ..tensor.layout import TensorLayout, row_major

WORKSPACE = "workspace"  # the allocation that holds all scratch memory
WORKSPACE_ALIGNMENT = 256  # as separate allocations would have
AMONG_RANKS = "ranks"  # a margin: as many multiprocessors as NCCL may take on this card


@dataclass(frozen=True, slots=True)
class Pointer:
    """`offset` bytes into the array in `slot`. The arguments come first, then the allocations."""

    slot: int
    offset: int = 0


@dataclass(slots=True)
class Operand(Array):
    """An array as a planner sees it: its `address` is a Pointer."""

    misalignment: int = 0  # of its slot's address, from a 16-byte boundary
    aliases: Mapping[int, bool] = field(default_factory=dict)  # by slot: is the start the same?

    def seen_as(self, layout: TensorLayout, offset: int = 0) -> Operand:
        address = Pointer(self.address.slot, self.address.offset + offset)
        return replace(self, layout=layout, address=address)

    def aligned_to(self, nbytes: int) -> bool:
        return (self.misalignment + self.address.offset) % nbytes == 0

    def overlaps(self, other: Array) -> bool:
        return other.address.slot in self.aliases

    def starts_at(self, other: Array) -> bool:
        return self.aliases.get(other.address.slot, False)


class Allocation(NamedTuple):
    name: str
    layout: TensorLayout
    output: bool  # an array of x's library; otherwise bare memory, which a captured graph keeps


class HostCall(NamedTuple):
    """A step that is not a kernel of ours: a copy, a cuDNN call, a collective.

    `function` gets the ExecutionContext, then `arguments` with arrays in place of operands. It may
    return arrays by name, which join the call's results.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


Start = Callable[[int, list[int]], None]  # a loaded launch: it takes a stream and each address


class Launcher(Protocol):
    """A GPU, the CPU, or the tests' simulator."""

    def load(self, launch: Any) -> Start:
        """Compile or fetch the kernel. Only the thread that calls this may start the result."""


class LaunchPlan(NamedTuple):
    allocations: tuple[Allocation, ...]
    steps: tuple[Any, ...]  # host calls, and launches for the launcher
    launcher: Any
    mutated: tuple[str, ...]  # the arguments that torch would count as changed in place
    metadata: Any  # what the planner returned


class PlanBuilder:
    """What a planner writes its plan into."""

    def __init__(
        self,
        device: int,
        arguments: tuple[Array, ...] = (),
        cooperative: bool = True,
        margin: str = "0",
    ) -> None:
        self.device, self.arguments = device, arguments
        self.cooperative, self.margin = cooperative, margin
        self.mutated: list[str] = []
        self.written: list[Array] = []  # all that the steps may write
        self._workspace = -1  # its place among the allocations
        self._allocations: list[Allocation] = []
        self._steps: list[Any] = []
        self._launcher: Launcher | None = None

    def output(self, name: str, layout: TensorLayout) -> Operand:
        return self._allocate(Allocation(name, layout, True))

    def temporary(self, layout: TensorLayout, name: str = "") -> Operand:
        """One with a name can be kept for the backward."""
        return self._allocate(Allocation(name or f"temporary {self._next_slot}", layout, False))

    def scratch(self, nbytes: int) -> Any:
        """A pointer to uninitialised memory in the call's one workspace."""
        if self._workspace < 0:
            self._workspace = len(self._allocations)
            self._allocations.append(Allocation(WORKSPACE, row_major((0,), BYTE), False))
        workspace = self._allocations[self._workspace]
        offset = -(-workspace.layout.size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        grown = row_major((offset + nbytes,), BYTE)
        self._allocations[self._workspace] = workspace._replace(layout=grown)
        return Pointer(len(self.arguments) + self._workspace, offset)

    def launch(self, launcher: Launcher, launch: Any) -> None:
        self._launcher = launcher
        self._steps.append(launch)

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._steps.append(HostCall(function, arguments))

    def fill(self, array: Array, value: float) -> None:
        if array.layout.size:
            self.call(lambda ctx, target: ctx.fill(target, value), array)

    def build(self, metadata: Any) -> LaunchPlan:
        allocations, steps = tuple(self._allocations), tuple(self._steps)
        return LaunchPlan(allocations, steps, self._launcher, tuple(self.mutated), metadata)

    @property
    def _next_slot(self) -> int:
        return len(self.arguments) + len(self._allocations)

    def _allocate(self, allocation: Allocation) -> Operand:
        operand = Operand(None, "", Pointer(self._next_slot), allocation.layout, self.device)
        self._allocations.append(allocation)
        self.written.append(operand)
        return operand


def bind(value: Any, slots: list[Any]) -> Any:
    """With addresses as `slots`, resolve the Pointers in `value`; with arrays, the Operands."""
    if type(value) is Pointer:
        return slots[value.slot] + value.offset
    if type(value) is Operand:
        return slots[value.address.slot].seen_as(value.layout, value.address.offset)
    if type(value) is dict:
        return {name: bind(entry, slots) for name, entry in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [bind(entry, slots) for entry in value])
    return value
