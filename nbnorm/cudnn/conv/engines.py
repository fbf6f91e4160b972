"""States a convolution in cuDNN's graph API, and lists the plans that can run it.

Unlike the deprecated convolution calls, this API says of each engine whether it uses tensor cores,
is deterministic, or rounds its input.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...kernels.dtypes import FLOAT64, Dtype
from ...kernels.errors import BackendError
from ..arguments import Shape
from ..buffers import ALIGNMENT
from ..descriptors import DATA_TYPES
from ..library import CudnnError, load
from . import graph
from .graph import Node
from .shapes import Geometry, layout_in_order

# Kinds of descriptor, and then each one's attributes.
CONVOLUTION, ENGINE, CONFIG, HEURISTIC, PLAN, GRAPH, PACK, TENSOR = 1, 2, 3, 4, 5, 15, 16, 17
COMPUTE_TYPE, MODE, DILATION, STRIDE, PADDING_AFTER, PADDING_BEFORE, SPATIAL_AXES = range(100, 107)
HEURISTIC_MODE, HEURISTIC_GRAPH, HEURISTIC_RESULTS = 200, 201, 202
CONFIG_ENGINE, ENGINE_NOTES = 300, 1303
PLAN_HANDLE, PLAN_CONFIG, PLAN_WORKSPACE = 400, 401, 402
GRAPH_HANDLE, GRAPH_OPERATIONS = 800, 801
TENSOR_ALIGNMENT, TENSOR_TYPE, TENSOR_SHAPE, TENSOR_STRIDES, TENSOR_ID = 900, 901, 902, 903, 906
PACK_IDS, PACK_ADDRESSES, PACK_WORKSPACE = 1000, 1001, 1003

CROSS_CORRELATION = 1
RECOMMENDED, FALLBACK = 0, 2  # the heuristic's lists; the second is slow, and takes more shapes
TENSOR_CORES, NARROWS_INPUT, NARROWS_SUMS, NONDETERMINISTIC = 0, 1, 2, 4  # an engine's notes
MOST_NOTES = 32
IDS = (1, 2, 3)  # of x, w and y


class Direction(NamedTuple):
    """A kind of descriptor, and its attributes."""

    kind: int
    alpha: int
    beta: int
    convolution: int
    tensors: tuple[int, int, int]  # x, w and y, or their gradients


DIRECTIONS = {  # by the tensor that is written
    "y": Direction(10, 700, 701, 702, (704, 703, 705)),
    "x": Direction(12, 706, 707, 708, (710, 709, 711)),
    "w": Direction(11, 712, 713, 714, (716, 715, 717)),
}


class Problem(NamedTuple):
    written: str
    geometry: Geometry
    dtype: Dtype
    channels_last: bool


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


class Plan:
    """An engine with its settings, built for one problem. It serves one thread."""

    def __init__(self, handle: int, config: Node) -> None:
        self._node = Node(PLAN).set(PLAN_HANDLE, graph.HANDLE, handle).link(PLAN_CONFIG, config)
        [self.workspace_bytes] = self._node.finalize().get(PLAN_WORKSPACE, graph.INT64)

    def bind(self, handle: int, addresses: list[int], workspace: int) -> Callable[[], None]:
        """A function that launches the plan on x, w and y."""
        pack = (
            Node(PACK)
            .set(PACK_IDS, graph.INT64, *IDS)
            .set(PACK_ADDRESSES, graph.POINTER, *addresses)
            .set(PACK_WORKSPACE, graph.POINTER, workspace)
            .finalize()
        )
        return lambda: load().call("cudnnBackendExecute", handle, self._node.pointer, pack.pointer)


def plans(
    handle: int, problem: Problem, rules: Rules, source: int, refusals: list[str]
) -> Iterator[Plan]:
    """Those of one list that keep the rules, best first. Each is built when it is asked for.

    cuDNN's reasons for refusing the list, or a plan, are added to `refusals`.
    """
    forbidden = rules.forbidden_notes()
    try:
        heuristic = Node(HEURISTIC).set(HEURISTIC_MODE, graph.HEURISTIC_MODE, source)
        heuristic.link(HEURISTIC_GRAPH, _operation_graph(handle, problem)).finalize()
        configs = heuristic.children(HEURISTIC_RESULTS, CONFIG)
    except BackendError as error:
        refusals.append(str(error))
        return
    for config in configs:
        [engine] = config.children(CONFIG_ENGINE, ENGINE, most=1)
        if forbidden.intersection(engine.get(ENGINE_NOTES, graph.NUMERICAL_NOTE, MOST_NOTES)):
            continue
        try:
            plan = Plan(handle, config)
        except (BackendError, CudnnError) as error:  # the lists include engines that do not fit
            refusals.append(str(error))
            continue
        if plan.workspace_bytes <= rules.workspace_limit:
            yield plan


def _operation_graph(handle: int, problem: Problem) -> Node:
    geometry, real = problem.geometry.with_two_axes_or_more(), problem.dtype.acc
    convolution = (
        Node(CONVOLUTION)
        .set(COMPUTE_TYPE, graph.DATA_TYPE, DATA_TYPES[real])
        .set(MODE, graph.CONVOLUTION_MODE, CROSS_CORRELATION)
        .set(SPATIAL_AXES, graph.INT64, len(geometry.stride))
        .set(PADDING_BEFORE, graph.INT64, *geometry.padding)
        .set(PADDING_AFTER, graph.INT64, *geometry.padding)
        .set(DILATION, graph.INT64, *geometry.dilation)
        .set(STRIDE, graph.INT64, *geometry.stride)
        .finalize()
    )
    direction = DIRECTIONS[problem.written]
    operation = Node(direction.kind).link(direction.convolution, convolution)
    shapes = geometry.x, geometry.w, geometry.y
    for attribute, identifier, shape in zip(direction.tensors, IDS, shapes, strict=True):
        operation.link(attribute, _tensor(identifier, shape, problem))
    factor = graph.DOUBLE if real is FLOAT64 else graph.FLOAT
    operation.set(direction.alpha, factor, 1).set(direction.beta, factor, 0).finalize()
    operations = Node(GRAPH).link(GRAPH_OPERATIONS, operation)
    return operations.set(GRAPH_HANDLE, graph.HANDLE, handle).finalize()


def _tensor(identifier: int, shape: Shape, problem: Problem) -> Node:
    dtype = problem.dtype
    strides = layout_in_order(shape, dtype, problem.channels_last).strides
    return (
        Node(TENSOR)
        .set(TENSOR_TYPE, graph.DATA_TYPE, DATA_TYPES[dtype])
        .set(TENSOR_SHAPE, graph.INT64, *shape)
        .set(TENSOR_STRIDES, graph.INT64, *(stride // dtype.itemsize for stride in strides))
        .set(TENSOR_ID, graph.INT64, identifier)
        .set(TENSOR_ALIGNMENT, graph.INT64, ALIGNMENT)
        .finalize()
    )
