"""States a convolution in cuDNN's graph API."""

from typing import NamedTuple

from ...kernels.dtypes import FLOAT64, Dtype
from ...kernels.tensor.context import element_strides
from ..arguments import Shape
from ..descriptors import DATA_TYPES
from ..graph import nodes
from ..graph.engines import Rules
from ..graph.nodes import Node
from .shapes import Geometry, layout_in_order

CONVOLUTION = 1  # a kind of descriptor, and then its attributes
COMPUTE_TYPE, MODE, DILATION, STRIDE, PADDING_AFTER, PADDING_BEFORE, SPATIAL_AXES = range(100, 107)

CROSS_CORRELATION = 1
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


class ConvComputation(NamedTuple):
    written: str
    geometry: Geometry
    dtype: Dtype
    channels_last: bool

    def operations(self) -> list[Node]:
        geometry, real = self.geometry.with_two_axes_or_more(), self.dtype.acc
        convolution = (
            Node(CONVOLUTION)
            .set(COMPUTE_TYPE, nodes.DATA_TYPE, DATA_TYPES[real])
            .set(MODE, nodes.CONVOLUTION_MODE, CROSS_CORRELATION)
            .set(SPATIAL_AXES, nodes.INT64, len(geometry.stride))
            .set(PADDING_BEFORE, nodes.INT64, *geometry.padding)
            .set(PADDING_AFTER, nodes.INT64, *geometry.padding)
            .set(DILATION, nodes.INT64, *geometry.dilation)
            .set(STRIDE, nodes.INT64, *geometry.stride)
            .finalize()
        )
        direction = DIRECTIONS[self.written]
        operation = Node(direction.kind).link(direction.convolution, convolution)
        shapes = geometry.x, geometry.w, geometry.y
        for attribute, identifier, shape in zip(direction.tensors, IDS, shapes, strict=True):
            operation.link(attribute, self._tensor(identifier, shape))
        factor = nodes.DOUBLE if real is FLOAT64 else nodes.FLOAT
        operation.set(direction.alpha, factor, 1).set(direction.beta, factor, 0).finalize()
        return [operation]

    def refusal(self, rules: Rules) -> str:
        order = "channels-last" if self.channels_last else "channels-first"
        demands = [f"workspace_limit={rules.workspace_limit}"]
        demands += ["deterministic=True"] * rules.deterministic
        demands += ["tensor_cores='never'"] * (not rules.tensor_cores)
        return (
            f"cuDNN has no algorithm for this {self.dtype.name} {order} convolution, "
            f"{self.geometry}, with {' and '.join(demands)}; ask for less, or try another dtype "
            "or memory order"
        )

    def _tensor(self, identifier: int, shape: Shape) -> Node:
        strides = element_strides(layout_in_order(shape, self.dtype, self.channels_last))
        return nodes.tensor(identifier, DATA_TYPES[self.dtype], shape, strides)
