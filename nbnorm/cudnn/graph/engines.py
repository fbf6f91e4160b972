"""Lists the engines that can run a graph of operations, and builds plans from them.

Unlike the deprecated calls, the graph API says of each engine whether it uses tensor cores, is
deterministic, or rounds its input.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, Protocol

from ...kernels.errors import BackendError
from ..library import CudnnError, load
from . import nodes
from .nodes import Node

# Kinds of descriptor, and then each one's attributes.
ENGINE, CONFIG, HEURISTIC, PLAN, GRAPH, PACK = 2, 3, 4, 5, 15, 16
HEURISTIC_MODE, HEURISTIC_GRAPH, HEURISTIC_RESULTS = 200, 201, 202
CONFIG_ENGINE, ENGINE_NOTES = 300, 1303
PLAN_HANDLE, PLAN_CONFIG, PLAN_WORKSPACE = 400, 401, 402
GRAPH_HANDLE, GRAPH_OPERATIONS = 800, 801
PACK_IDS, PACK_ADDRESSES, PACK_WORKSPACE = 1000, 1001, 1003

RECOMMENDED, FALLBACK = 0, 2  # the heuristic's lists; the second is unranked, and takes more shapes
TENSOR_CORES, NARROWS_INPUT, NARROWS_SUMS, NONDETERMINISTIC = 0, 1, 2, 4  # an engine's notes
MOST_NOTES = 32

Addresses = Mapping[int, int]  # by the identifier of each tensor that is not virtual


class Rules(NamedTuple):
    """How the caller wants a plan chosen."""

    autotune: bool
    deterministic: bool
    tensor_cores: bool
    workspace_limit: int

    def forbidden_notes(self) -> set[int]:
        notes = {NARROWS_INPUT} | ({NONDETERMINISTIC} if self.deterministic else set())
        # On an H100 the best engines for float16 RGB images narrow, and are twice as fast.
        return notes | (set() if self.tensor_cores else {TENSOR_CORES, NARROWS_SUMS})


class Computation(Hashable, Protocol):
    """What is to be computed, with no addresses."""

    def operations(self) -> list[Node]: ...

    def refusal(self, rules: Rules) -> str:
        """What to tell the caller if no engine takes it."""


class ExecutionPlan:
    """An engine with its settings, built for one computation. It serves one thread."""

    def __init__(self, handle: int, config: Node) -> None:
        self._node = Node(PLAN).set(PLAN_HANDLE, nodes.HANDLE, handle).link(PLAN_CONFIG, config)
        [self.workspace_bytes] = self._node.finalize().get(PLAN_WORKSPACE, nodes.INT64)

    def bind(self, handle: int, addresses: Addresses, workspace: int) -> Callable[[], None]:
        """A function that launches the plan."""
        pack = (
            Node(PACK)
            .set(PACK_IDS, nodes.INT64, *addresses)
            .set(PACK_ADDRESSES, nodes.POINTER, *addresses.values())
            .set(PACK_WORKSPACE, nodes.POINTER, workspace)
            .finalize()
        )
        return lambda: load().call("cudnnBackendExecute", handle, self._node.pointer, pack.pointer)


def offered(handle: int, computation: Computation, source: int) -> list[Node]:
    """One of the heuristic's lists of engines with their settings, best first."""
    graph = Node(GRAPH).link(GRAPH_OPERATIONS, *computation.operations())
    graph.set(GRAPH_HANDLE, nodes.HANDLE, handle).finalize()
    heuristic = Node(HEURISTIC).set(HEURISTIC_MODE, nodes.HEURISTIC_MODE, source)
    return heuristic.link(HEURISTIC_GRAPH, graph).finalize().children(HEURISTIC_RESULTS, CONFIG)


def plans(
    handle: int, computation: Computation, rules: Rules, source: int, refusals: list[str]
) -> Iterator[ExecutionPlan]:
    """Those of one list that keep the rules, best first. Each is built when it is asked for.

    cuDNN's reasons for refusing the list, or a plan, are added to `refusals`.
    """
    forbidden = rules.forbidden_notes()
    try:
        configs = offered(handle, computation, source)
    except BackendError as error:
        refusals.append(str(error))
        return
    for config in configs:
        [engine] = config.children(CONFIG_ENGINE, ENGINE, most=1)
        if forbidden.intersection(engine.get(ENGINE_NOTES, nodes.NUMERICAL_NOTE, MOST_NOTES)):
            continue
        try:
            plan = ExecutionPlan(handle, config)
        except (BackendError, CudnnError) as error:  # the lists include engines that do not fit
            refusals.append(str(error))
            continue
        if plan.workspace_bytes <= rules.workspace_limit:
            yield plan
