"""The descriptors of cuDNN's graph API, each of which is a set of typed attributes."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_bool, c_double, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple, Self

from ..buffers import ALIGNMENT
from ..library import Owned, load

TENSOR = 17  # a kind of descriptor, and then its attributes
TENSOR_ALIGNMENT, TENSOR_TYPE, TENSOR_SHAPE, TENSOR_STRIDES = range(900, 904)
TENSOR_ID, VIRTUAL, BY_VALUE = range(906, 909)


class Type(NamedTuple):
    code: int
    element: Any


HANDLE, POINTER, NODE = Type(0, c_void_p), Type(6, c_void_p), Type(15, c_void_p)
INT64, FLOAT, DOUBLE = Type(3, c_int64), Type(4, c_float), Type(5, c_double)
BOOLEAN, DATA_TYPE, CONVOLUTION_MODE = Type(2, c_bool), Type(1, c_int), Type(7, c_int)
POINTWISE_MODE, NORM_MODE, NORM_PHASE = Type(14, c_int), Type(27, c_int), Type(28, c_int)
HEURISTIC_MODE, KNOB_TYPE, NUMERICAL_NOTE = Type(8, c_int), Type(9, c_int), Type(11, c_int)


class Node(Owned):
    def __init__(self, kind: int) -> None:
        self._library = load()
        super().__init__(
            self._library, "cudnnBackendCreateDescriptor", "cudnnBackendDestroyDescriptor", kind
        )
        self._needed: list[Node] = []  # cuDNN may point into these for as long as this one lives

    def set(self, attribute: int, type_: Type, *values: float) -> Self:
        elements = (type_.element * len(values))(*values)
        self._library.call(
            "cudnnBackendSetAttribute", self.pointer, attribute, type_.code, len(values), elements
        )
        return self

    def link(self, attribute: int, *others: Node) -> Self:
        self._needed += others
        return self.set(attribute, NODE, *(other.pointer for other in others))

    def finalize(self) -> Self:
        self._library.call("cudnnBackendFinalize", self.pointer)
        return self

    def get(self, attribute: int, type_: Type, most: int = 1) -> list[int]:
        elements = (type_.element * most)()
        return elements[: self._get(attribute, type_, elements)]

    def children(self, attribute: int, kind: int, most: int | None = None) -> list[Node]:
        """cuDNN fills in descriptors that the caller has made."""
        count = self._get(attribute, NODE, None) if most is None else most
        if count == 0:
            return []
        nodes = [Node(kind) for _ in range(count)]
        for node in nodes:
            node._needed.append(self)
        pointers = (c_void_p * count)(*(node.pointer for node in nodes))
        return nodes[: self._get(attribute, NODE, pointers)]

    def _get(self, attribute: int, type_: Type, into: Any) -> int:
        count, room = c_int64(), 0 if into is None else len(into)
        self._library.call(
            "cudnnBackendGetAttribute",
            *(self.pointer, attribute, type_.code, room, byref(count), into),
        )
        return count.value


def tensor(
    identifier: int, data_type: int, shape: Sequence[int], strides: Sequence[int], *flags: int
) -> Node:
    """Strides count elements. A VIRTUAL tensor has no memory, and one BY_VALUE is on the host."""
    node = (
        Node(TENSOR)
        .set(TENSOR_TYPE, DATA_TYPE, data_type)
        .set(TENSOR_SHAPE, INT64, *shape)
        .set(TENSOR_STRIDES, INT64, *strides)
        .set(TENSOR_ID, INT64, identifier)
        .set(TENSOR_ALIGNMENT, INT64, ALIGNMENT)
    )
    for flag in flags:
        node.set(flag, BOOLEAN, True)
    return node.finalize()
