"""The calls of torch's that we take: a norm, then an add, and then an activation.

The eager tracer and the compile back end both find them with `match`, in their torch.fx graphs.
"""

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..kernels.formulas.activations import activations
from ..spec import NormSpec, Operands
from .patches import IS_STOCK, is_stock

TORCHS_NORMS = {getattr(functional, f"{norm}_norm"): norm for norm in IS_STOCK}
# The ways to write an add, and whether each works in place.
ADDS = {operator.add: False, torch.add: False, "add": False, operator.iadd: True, "add_": True}


class ActivationCall(NamedTuple):
    """What a call to one of torch's functions computes."""

    name: str | None  # of our activation; None for a call that returns its input
    in_place: bool = False
    slope: float = 0.0
    function: str = ""  # its name in torch


IDENTITY = ActivationCall(None)


class Match(NamedTuple):
    """A norm, and as much as can be fused of what follows it."""

    nodes: tuple[fx.Node, ...]  # the norm's result first
    last_step: str = "norm"  # or "add" or "activation": what the last node is
    add: Any = None  # its node
    residual: Any = None  # the node of the other addend
    activation: ActivationCall = IDENTITY


def records_of(function: Any, args: Any, kwargs: Any) -> tuple[NormSpec, Operands]:
    """A call to one of `TORCHS_NORMS`."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    training = given.get("training", given.get("use_input_stats", True))
    spec = NormSpec(TORCHS_NORMS[function], training, given.get("momentum", 0.0), given["eps"])
    names = "input", "weight", "bias", "running_mean", "running_var"
    return spec._replace(num_groups=given.get("num_groups")), Operands(*map(given.get, names))


def match(
    norm: fx.Node,
    activation_of: Callable[[fx.Node], ActivationCall | None],
    allows: Callable[[Match], bool],
) -> Match:
    """The longest match. `allows` has the caller's own conditions on each last node."""
    found = Match((norm,))
    while not found.activation.name:
        readers = sorted({user for node in found.nodes for user in node.users} - {*found.nodes})
        if not readers or not (reader := readers[0]).args:
            break
        reads_first, longer = reader.args[0] in found.nodes, None
        if reads_first and (call := activation_of(reader)):
            if not found.add or activations(call.slope)[call.name].takes_residual:
                longer = found._replace(last_step="activation", activation=call)
                in_place = call.in_place
        elif not found.add and (residual := _other_addend(reader, found.nodes)):
            longer = found._replace(last_step="add", add=reader, residual=residual)
            in_place = ADDS[reader.target] and reads_first
        # Only after a step in place do the other readers see its result too.
        if longer is None or (len(readers) > 1 and not in_place):
            break
        if not allows(longer := longer._replace(nodes=(*found.nodes, reader))):
            break
        found = longer
    return found


def fusion_name(adds: bool, activation: str | None) -> str:
    """As `fusions` and `report` give it: "add+relu", say, or "" for nothing."""
    return "+".join(filter(None, ("add" * adds, activation)))


def _other_addend(node: fx.Node, fused: tuple[fx.Node, ...]) -> fx.Node | None:
    if node.op == "call_module" or node.target not in ADDS or node.kwargs or len(node.args) != 2:
        return None
    others = [each for each in node.args if each not in fused]
    return others[0] if len(others) == 1 and isinstance(others[0], fx.Node) else None


def _without_options(name: str) -> Callable[..., ActivationCall]:
    return lambda inplace=False: ActivationCall(name, inplace)


def _leaky_relu(negative_slope: Any = 0.01, inplace: Any = False) -> ActivationCall | None:
    """With a slope of 0 the kernels do ReLU, which unlike this stops an infinite gradient."""
    fits = math.isfinite(negative_slope) and negative_slope != 0
    return ActivationCall("leaky_relu", inplace, float(negative_slope)) if fits else None


def _hardtanh(min_val: Any = -1, max_val: Any = 1, inplace: Any = False) -> ActivationCall | None:
    return ActivationCall("relu6", inplace) if (min_val, max_val) == (0, 6) else None


def _dropout(p: Any = 0.5, training: Any = True, inplace: Any = False) -> ActivationCall | None:
    return ActivationCall(None, inplace) if p == 0 or (training is False and 0 <= p <= 1) else None


# By their names in `torch.nn.functional`. Each takes that function's arguments after the input,
# and gives None for values that the kernels do not compute.
_FUNCTIONS: dict[str, Callable[..., ActivationCall | None]] = {
    **{name: _without_options(name) for name in ("relu", "relu6", "hardswish", "silu", "mish")},
    "relu_": lambda: ActivationCall("relu", True),
    "leaky_relu": _leaky_relu,
    "leaky_relu_": lambda negative_slope=0.01: _leaky_relu(negative_slope, True),
    "hardtanh": _hardtanh,
    "gelu": lambda *, approximate="none": ActivationCall("gelu") if approximate == "none" else None,
    "dropout": _dropout,
}


def activation_call(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ActivationCall | None:
    """`target` is a function or a tensor method's name, and `args` begins with the input."""
    name, options = _name_of(target), [*args[1:], *kwargs.values()]
    if name is None or not args or any(type(o) not in (bool, int, float, str) for o in options):
        return None
    if options and target in ("relu", torch.relu):  # unlike F.relu, they have none
        return None
    try:
        call = _FUNCTIONS[name](*args[1:], **kwargs)
    except (TypeError, ValueError):  # torch will word the error
        return None
    return call and call._replace(function=name)


def _name_of(target: Any) -> str | None:
    for name in "relu", "relu_":
        if (type(target) is str and target == name) or target is getattr(torch, name):
            return name if is_stock(Tensor if type(target) is str else torch, name) else None
    found = (name for name in _FUNCTIONS if target is getattr(functional, name))
    return next((name for name in found if is_stock(functional, name)), None)
