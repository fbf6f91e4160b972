"""A norm in Dynamo's graph as a `NormSpec` and its `Operands`, which are nodes."""

import inspect

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from ...spec import NormSpec, Operands
from .._private import is_plain_fake
from ..eligibility import PARAMETER_DTYPES
from ..patches import batch_norm_is_stock, group_norm_is_stock, instance_norm_is_stock
from .examples import example, storages

_FUNCTIONS = {  # each one's norm, and the test that it is not patched
    functional.batch_norm: ("batch", batch_norm_is_stock),
    functional.group_norm: ("group", group_norm_is_stock),
    functional.instance_norm: ("instance", instance_norm_is_stock),
}


class LeftToInductor(Exception):
    """Its message says which layers those are."""


def is_torchs_norm(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in _FUNCTIONS


def parse(node: fx.Node) -> tuple[NormSpec, Operands]:
    """Our operator's result for these may differ from the node's in dtype and layout."""
    norm, is_stock = _FUNCTIONS[node.target]
    if not is_stock():
        raise LeftToInductor("that are patched")
    spec, operands = _records(norm, node)
    if spec.training is not True:
        raise LeftToInductor("with frozen statistics, which it merges into their neighbours")
    if type(spec.momentum) not in (int, float) or type(spec.eps) not in (int, float):
        # If they are the layer's attributes, Dynamo comes back with their values.
        raise LeftToInductor("whose momentum or eps is not a constant")
    if spec.norm == "group" and (type(spec.num_groups) is not int or spec.num_groups < 1):
        raise LeftToInductor("whose count of groups is not a constant")
    if not all(is_plain_fake(example(each)) for each in operands if each is not None):
        raise LeftToInductor("on tensor subclasses, or under torch.func")
    if not _kernels_take(spec, Operands(*map(example, operands))):
        raise LeftToInductor("with arguments that the kernels do not take")
    memory, written = storages(operands), storages([operands.running_mean, operands.running_var])
    if any(memory.count(each) > 1 for each in written):
        raise LeftToInductor("whose running statistics share memory with another argument")
    return spec, operands


def _records(norm: str, node: fx.Node) -> tuple[NormSpec, Operands]:
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    given = call.arguments
    training = given.get("training", given.get("use_input_stats", True))
    spec = NormSpec(norm, training, given.get("momentum", 0.0), given["eps"])
    names = "input", "weight", "bias", "running_mean", "running_var"
    return spec._replace(num_groups=given.get("num_groups")), Operands(*map(given.get, names))


def _kernels_take(spec: NormSpec, examples: Operands) -> bool:
    """For every input that the graph serves. What torch might refuse is left to it."""
    x = examples.x
    if not (x.is_cuda or x.is_cpu) or x.dtype not in PARAMETER_DTYPES or x.ndim < 2:
        return False
    statistics = [t for t in (examples.running_mean, examples.running_var) if t is not None]
    per_channel = [t for t in (examples.weight, examples.bias) if t is not None] + statistics
    several_channels = spec.norm == "group" and statically_known_true(x.shape[1] > spec.num_groups)
    several_places = any(statically_known_true(length > 1) for length in x.shape[2:])
    return (
        spec.eps > 0
        and all(statically_known_true(length > 0) for length in x.shape)
        and (spec.norm == "batch" or several_channels or several_places)
        and len(statistics) != 1
        and not any(each.requires_grad for each in statistics)
        and all(each.dtype in PARAMETER_DTYPES[x.dtype] for each in per_channel)
        and all(each.device == x.device and each.ndim == 1 for each in per_channel)
    )
