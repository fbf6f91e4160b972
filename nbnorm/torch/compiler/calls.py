"""A norm in Dynamo's graph, as a call to our operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from .._private import is_plain_fake
from ..dispatch import PARAMETER_DTYPES
from ..fused_operator import EACH_CHANNEL, FUSED
from ..stock import batch_norm_is_stock, group_norm_is_stock, instance_norm_function_is_stock
from .examples import example


class Call(NamedTuple):
    """The arguments of `FUSED`."""

    x: Any
    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    counter: Any
    residual: Any
    momentum: Any
    eps: Any
    groups: int | None = None
    activation: str | None = None
    negative_slope: float = 0.0


class LeftToInductor(Exception):
    """Its message says which layers those are."""


class Reads:
    """The memory that the graph has read so far, other than by our operator.

    Inductor puts an elementwise read off until its result is needed, and does not notice that a
    custom operator has written to the memory meanwhile.
    """

    def __init__(self) -> None:
        self._storages: set[Any] = set()

    def note(self, node: fx.Node) -> None:
        if node.target is not FUSED and not _counts(node):
            values = map(example, node.all_input_nodes)
            self._storages.update(each.untyped_storage() for each in filter(is_plain_fake, values))

    def may_overwrite(self, node: fx.Node) -> bool:
        own = node.op == "placeholder" or node.target in (torch.zeros_like, torch.ones_like)
        return own and not self.has(node)

    def has(self, node: fx.Node) -> bool:
        return example(node).untyped_storage() in self._storages


def is_norm(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in (FUSED, *_TORCHS)


def call_of(node: fx.Node, read: Reads) -> Call:
    """Its result may differ from the node's in dtype and layout."""
    if node.target is FUSED:  # a layer with `keep_when_compiled`
        return Call(*node.args)
    is_stock, parse = _TORCHS[node.target]
    if not is_stock():
        raise LeftToInductor("that are patched")
    call = parse(*node.args, **node.kwargs)
    x, *per_channel = (example(each) for each in call[:5])
    if not all(is_plain_fake(example(each)) for each in call[:5] if each is not None):
        raise LeftToInductor("on tensor subclasses, or under torch.func")
    if not _kernels_take(x, [each for each in per_channel if each is not None], call):
        raise LeftToInductor("with arguments that the kernels do not take")
    if not all(read.may_overwrite(each) for each in call[3:5] if each is not None):
        raise LeftToInductor("whose running statistics something else has read or made")
    return call


def counter_before(node: fx.Node, call: Call, read: Reads) -> fx.Node | None:
    """A layer's `num_batches_tracked.add_(1)`, which our kernel does with no launch of its own."""
    if call.groups is not None:
        return None
    if not (_counts(add := node.prev) and read.may_overwrite(add.args[0])):
        return None
    return add if example(add.args[0]).device == example(call.x).device else None


def _counts(node: fx.Node) -> bool:
    if node.op != "call_method" or node.target != "add_" or node.users or node.kwargs:
        return False
    counter, step = example(node.args[0]), node.args[1]
    fits = is_plain_fake(counter) and counter.dtype is torch.int64 and counter.ndim == 0
    return fits and type(step) is int and step == 1


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Call:
    if training is not True:
        raise LeftToInductor("with frozen statistics, which it merges into their neighbours")
    if type(momentum) not in (int, float) or type(eps) not in (int, float):
        # If they are the layer's attributes, Dynamo comes back with their values.
        raise LeftToInductor("whose momentum or eps is not a constant")
    state = running_mean, running_var
    return Call(input, weight, bias, *state, None, None, float(momentum), float(eps))


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Call:
    if type(num_groups) is not int or num_groups < 1:
        raise LeftToInductor("whose count of groups is not a constant")
    return _batch_norm(input, None, None, weight, bias, True, 0.0, eps)._replace(groups=num_groups)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Call:
    tensors = input, running_mean, running_var, weight, bias
    return _batch_norm(*tensors, use_input_stats, momentum, eps)._replace(groups=EACH_CHANNEL)


_TORCHS: dict[Any, tuple[Callable[[], bool], Callable[..., Call]]] = {
    functional.batch_norm: (batch_norm_is_stock, _batch_norm),
    functional.group_norm: (group_norm_is_stock, _group_norm),
    functional.instance_norm: (instance_norm_function_is_stock, _instance_norm),
}


def _kernels_take(x: Any, per_channel: list[Any], call: Call) -> bool:
    """What torch might refuse is left to it."""
    if not (x.is_cuda or x.is_cpu) or x.dtype not in PARAMETER_DTYPES or x.ndim < 2:
        return False
    statistics = [example(each) for each in call[3:5] if each is not None]
    return (
        call.eps > 0
        and all(statically_known_true(length > 0) for length in x.shape)
        and (call.groups is None or _has_statistics(x, call.groups))
        and len(statistics) != 1
        and (not statistics or call.running_mean is not call.running_var)
        and not any(each.requires_grad for each in statistics)
        and all(each.dtype in PARAMETER_DTYPES[x.dtype] for each in per_channel)
        and all(each.device == x.device and each.ndim == 1 for each in per_channel)
    )


def _has_statistics(x: Any, groups: int) -> bool:
    """The kernels refuse a group of one value."""
    several_channels = groups != EACH_CHANNEL and statically_known_true(x.shape[1] > groups)
    return several_channels or any(statically_known_true(length > 1) for length in x.shape[2:])
