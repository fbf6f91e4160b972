"""States a batch norm in cuDNN's graph API, in the patterns that its engines recognize."""

from enum import IntEnum, auto
from typing import Literal, NamedTuple

from ...kernels.dtypes import Dtype
from ..descriptors import DATA_TYPES, NHWC
from ..graph import nodes
from ..graph.engines import Rules
from ..graph.nodes import BY_VALUE, VIRTUAL, Node
from .binding import ADD_RELU, PLAIN, RELU, SILU

# Kinds of descriptor, and then their attributes.
POINTWISE, POINTWISE_OPERATION, NORM_FORWARD, NORM_BACKWARD = 0, 13, 29, 30
POINTWISE_MODE, POINTWISE_PRECISION, SWISH_BETA = 0, 1, 8
FUNCTION, INPUT, SECOND_INPUT, OUTPUT, INPUT_GRADIENT, OUTPUT_GRADIENT = (
    750,
    751,
    752,
    753,
    756,
    757,
)
FORWARD_MODE, FORWARD_PHASE, FORWARD_Y, BACKWARD_MODE, BACKWARD_DY = 2000, 2001, 2013, 2100, 2104

INSTANCE_NORM, BATCH_NORM = 1, 2
INFERENCE, TRAINING = 0, 1
ADD, MULTIPLY, GREATER = 0, 1, 302
ACTIVATIONS = {RELU: 100, ADD_RELU: 100, SILU: 106}
DERIVATIVES = {RELU: 200, SILU: 206}
BIT = 11  # the data type of a mask

Direction = Literal["forward", "backward"]


class Id(IntEnum):
    """Identifies a tensor. They are grouped by shape: x's, one for each channel, and scalars."""

    X = auto()
    Y = auto()
    RESIDUAL = auto()
    MASK = auto()
    DY = auto()
    DX = auto()
    DRESIDUAL = auto()
    NORMALIZED = auto()  # these three are virtual
    SUM = auto()
    DNORMALIZED = auto()

    WEIGHT = auto()
    BIAS = auto()
    MEAN = auto()
    INVSTD = auto()
    OLD_MEAN = auto()
    OLD_VAR = auto()
    NEW_MEAN = auto()
    NEW_VAR = auto()
    DWEIGHT = auto()
    DBIAS = auto()

    EPS = auto()
    MOMENTUM = auto()
    ZERO = auto()


# The tensors of the two normalizing operations, by attribute.
_FORWARD = {2002: Id.X, 2003: Id.MEAN, 2004: Id.INVSTD, 2005: Id.WEIGHT, 2006: Id.BIAS}
_TRAINING = {2007: Id.EPS}
_RUNNING = {
    2008: Id.MOMENTUM,
    2009: Id.OLD_MEAN,
    2010: Id.OLD_VAR,
    2011: Id.NEW_MEAN,
    2012: Id.NEW_VAR,
}
_BACKWARD = {
    2101: Id.X,
    2102: Id.MEAN,
    2103: Id.INVSTD,
    2105: Id.WEIGHT,
    2107: Id.DWEIGHT,
    2108: Id.DBIAS,
    2109: Id.DX,
}


class NormComputation(NamedTuple):
    direction: Direction
    shape: tuple[int, int, int, int]  # (N, C, H, W), in either order
    order: int
    dtype: Dtype
    fused: int
    tracks: bool = False  # it updates running statistics
    norm: int = BATCH_NORM  # instance norm has neither those nor a fusion

    @property
    def masked(self) -> bool:
        """The forward saves ReLU's signs, since the backward cannot compute them again from x."""
        return self.fused == ADD_RELU or (self.fused == RELU and self.order != NHWC)

    def operations(self) -> list[Node]:
        return self._backward() if self.direction == "backward" else self._forward()

    def refusal(self, rules: Rules) -> str:
        order = "channels-last" if self.order == NHWC else "channels-first"
        fusion = "" if self.fused == PLAIN else "fused "
        return (
            f"cuDNN's graph API has no engine for the {fusion}{self.direction} of {order} "
            f"{self.dtype.name} data of shape {self.shape}. Its engines need sm_80 or later, "
            "and NVRTC; use another mode, or 'cuda'"
        )

    def _forward(self) -> list[Node]:
        if self.fused == PLAIN:
            return [self._normalize(TRAINING, Id.Y)]
        steps, z = [self._normalize(TRAINING, Id.NORMALIZED)], Id.NORMALIZED
        if self.fused == ADD_RELU:
            steps.append(self._binary(ADD, z, Id.RESIDUAL, Id.SUM))
            z = Id.SUM
        steps.append(self._pointwise(ACTIVATIONS[self.fused], {INPUT: z, OUTPUT: Id.Y}))
        if self.masked:
            steps.append(self._binary(GREATER, Id.Y, Id.ZERO, Id.MASK))
        return steps

    def _backward(self) -> list[Node]:
        if self.fused == PLAIN:
            return [self._differentiate(Id.DY)]
        if self.masked:
            dz = Id.DRESIDUAL if self.fused == ADD_RELU else Id.DNORMALIZED
            return [self._binary(MULTIPLY, Id.DY, Id.MASK, dz), self._differentiate(dz)]
        tensors = {INPUT: Id.NORMALIZED, OUTPUT_GRADIENT: Id.DY, INPUT_GRADIENT: Id.DNORMALIZED}
        return [
            self._normalize(INFERENCE, Id.NORMALIZED),
            self._pointwise(DERIVATIVES[self.fused], tensors),
            self._differentiate(Id.DNORMALIZED),
        ]

    def _normalize(self, phase: int, output: Id) -> Node:
        tensors = _FORWARD | {FORWARD_Y: output}
        if phase == TRAINING:
            tensors |= _TRAINING | (_RUNNING if self.tracks else {})
        operation = Node(NORM_FORWARD).set(FORWARD_MODE, nodes.NORM_MODE, self.norm)
        return self._connect(operation.set(FORWARD_PHASE, nodes.NORM_PHASE, phase), tensors)

    def _differentiate(self, gradient: Id) -> Node:
        operation = Node(NORM_BACKWARD).set(BACKWARD_MODE, nodes.NORM_MODE, self.norm)
        return self._connect(operation, _BACKWARD | {BACKWARD_DY: gradient})

    def _binary(self, mode: int, first: Id, second: Id, output: Id) -> Node:
        return self._pointwise(mode, {INPUT: first, SECOND_INPUT: second, OUTPUT: output})

    def _pointwise(self, mode: int, tensors: dict[int, Id]) -> Node:
        function = Node(POINTWISE).set(POINTWISE_MODE, nodes.POINTWISE_MODE, mode)
        function.set(POINTWISE_PRECISION, nodes.DATA_TYPE, DATA_TYPES[self.dtype.acc])
        if self.fused == SILU:
            function.set(SWISH_BETA, nodes.DOUBLE, 1)
        return self._connect(Node(POINTWISE_OPERATION).link(FUNCTION, function.finalize()), tensors)

    def _connect(self, operation: Node, tensors: dict[int, Id]) -> Node:
        for attribute, identifier in tensors.items():
            operation.link(attribute, self._tensor(identifier))
        return operation.finalize()

    def _tensor(self, identifier: Id) -> Node:
        shape, data_type, flags = self.shape, DATA_TYPES[self.dtype.acc], []
        if identifier >= Id.EPS:
            shape, flags = (1, 1, 1, 1), [BY_VALUE]
        elif identifier >= Id.WEIGHT:
            each_sample = self.norm == INSTANCE_NORM and identifier in (Id.MEAN, Id.INVSTD)
            shape = (shape[0] if each_sample else 1, shape[1], 1, 1)
        elif identifier >= Id.NORMALIZED:
            flags = [VIRTUAL]
            if identifier == Id.DNORMALIZED:  # no engine takes it wider than dy
                data_type = DATA_TYPES[self.dtype]
        else:
            data_type = BIT if identifier == Id.MASK else DATA_TYPES[self.dtype]
        _, c, h, w = shape
        strides = (h * w * c, 1, w * c, c) if self.order == NHWC else (c * h * w, h * w, w, 1)
        return nodes.tensor(identifier, data_type, shape, strides, *flags)
