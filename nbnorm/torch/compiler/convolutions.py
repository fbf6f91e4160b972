"""Has our operator also do the depthwise convolution that alone reads its result."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels.convolution import ACTIVATIONS, SIZES, STRIDES
from ...kernels.dtypes import FLOATS
from ...kernels.gpu.depthwise.plan import is_worth_fusing
from ...spec import NormSpec, Operands
from .._private import is_plain_fake
from ..eligibility import convolves_on
from ..ops.schema import pack, unpack
from .examples import (
    EXAMPLE,
    are_laid_out_alike,
    between,
    example,
    is_subclass_input,
    storages,
    switches_mode,
)

FUSED = "depthwise"
LARGE = 1024


class Conv2d(NamedTuple):
    """The arguments of `torch.conv2d`."""

    input: Any
    weight: Any
    bias: Any = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1


def fuse_convolution(call: fx.Node, y: fx.Node) -> str | None:
    """`FUSED`, or why a depthwise convolution of y is left as it is. None if there is none."""
    spec, operands = unpack(call.args)
    if (node := next(filter(lambda user: _is_depthwise(user, y), y.users), None)) is None:
        return None
    conv = Conv2d(*node.args, **node.kwargs)
    if (
        why := _in_the_norm(spec, operands)
        or _in_the_convolution(conv)
        or _in_the_graph(call, conv, node)
    ):
        return why
    (stride,) = _both_axes(conv.stride)
    if not gains_from_fusion(example(y), example(conv.weight).shape[-1], stride):
        return "fusing it would gain no time at this size and dtype"
    call.args = pack(spec._replace(stride=stride), operands._replace(filters=conv.weight))
    y.meta[EXAMPLE], call.meta[EXAMPLE] = example(node), [example(node), *example(call)[1:]]
    node.replace_all_uses_with(y)
    node.graph.erase_node(node)
    return FUSED


def gains_from_fusion(x: Any, size: int, stride: int) -> bool:
    """A length that is dynamic counts as large and even, so that no guard is added."""
    lengths = (n if type(n) is int else LARGE for n in x.shape[1:])
    return is_worth_fusing(size, stride, FLOATS[str(x.dtype).removeprefix("torch.")], *lengths)


def _is_depthwise(node: fx.Node, y: fx.Node) -> bool:
    if (
        node.target is not torch.conv2d
        or (conv := Conv2d(*node.args, **node.kwargs)).input is not y
    ):
        return False
    channels, shape = example(y).shape[1], example(conv.weight).shape
    return example(y).ndim == 4 and statically_known_true((shape[0] == channels) & (shape[1] == 1))


def _in_the_norm(spec: NormSpec, operands: Operands) -> str | None:
    if spec.norm != "batch" or not spec.training or spec.ranks:
        return "only batch norm that trains on one rank goes inside it"
    if operands.residual is not None:
        return "an add comes before it"
    if spec.activation not in ACTIVATIONS:
        return "it takes only ReLU, ReLU6, SiLU and hardswish"
    if not convolves_on(x := example(operands.x)):
        return "it needs float16, bfloat16 or float32 on a GPU"
    if not _is_channels_last(x):
        return "it needs dense, channels-last tensors"
    return None


def _in_the_convolution(conv: Conv2d) -> str | None:
    if conv.bias is not None:
        return "it has a bias"
    *_, height, width = (filters := example(conv.weight)).shape
    size = next((k for k in SIZES if statically_known_true((height == k) & (width == k))), 0)
    if not size or _both_axes(conv.stride) not in [{stride} for stride in STRIDES]:
        return "it is not 3x3 or 5x5 with a stride of 1 or 2"
    if _both_axes(conv.padding) not in ({size // 2}, {"same"}) or _both_axes(conv.dilation) != {1}:
        return "it is dilated, or its padding is not half a filter"
    if not is_plain_fake(filters) or is_subclass_input(conv.weight):
        return "its filters are a tensor subclass"
    return None


def _in_the_graph(call: fx.Node, conv: Conv2d, node: fx.Node) -> str | None:
    """The operator stays where the norm was, so the convolution would run that much earlier."""
    y, filters, result = conv.input, conv.weight, example(node)
    if len(y.users) > 1:
        return "something else reads its input too"
    (memory,) = storages([filters])
    touched = any(memory in storages(each.all_input_nodes) for each in between(call, node))
    if filters > call or touched or memory in storages(call.all_input_nodes):
        return "its filters are computed or used after the norm"
    if result.dtype is not example(y).dtype or any(map(switches_mode, between(call, node))):
        return "autocast or another mode sets it apart from the norm"
    return None if _is_channels_last(result) else "it needs dense, channels-last tensors"


def _is_channels_last(tensor: Any) -> bool:
    return are_laid_out_alike(tensor, torch.empty_like(tensor, memory_format=torch.channels_last))


def _both_axes(option: Any) -> set[Any]:
    """One value if they agree. What is not a constant equals nothing."""
    values = option if isinstance(option, tuple | list) else [option]
    return {value if type(value) in (int, str) else None for value in values}
