"""What a traced forward holds in place of tensors, modules and functions.

A proxy never answers a question, since the real thing might answer otherwise. It records what
is done with it, or raises.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import fx

from .bytecode import Untraceable, unpacking

SCALARS = (bool, int, float, str, type(None))
_CONSTANTS = (*SCALARS, complex, type(...), torch.dtype)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos invert"


class Proxy:
    """Its attributes are the traced code's to ask for, so its own state is behind `inside`."""

    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "state", state)

    def __getattribute__(self, name: str) -> Any:
        raise Untraceable(f"it reads the {name} of a child or a function")


def inside(proxy: Proxy) -> tuple[Any, ...]:
    return object.__getattribute__(proxy, "state")


def _refuse(*_: Any) -> NoReturn:
    raise Untraceable("it branches on, looks up, iterates over or prints a traced value")


for _name in ("bool", "hash", "eq", "ne", "iter", "contains", "str", "repr", "format"):
    setattr(Proxy, f"__{_name}__", _refuse)


class Callee(Proxy):
    """It can be called, and nothing else."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return inside(self)[0](*args, **kwargs)


class Namespace(Proxy):
    """Made of a function that gives its attributes, and perhaps one that gives its items."""

    def __getattribute__(self, name: str) -> Any:
        return inside(self)[0](name)

    def __iter__(self) -> Iterator[Any]:
        _, *items = inside(self)
        return iter(items[0]()) if items else _refuse()


class Value(Proxy):
    """The result of a node. It need not be a tensor."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            _refuse()
        return _apply(getattr, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Value:
        node = inside(self)[0]
        is_method = node.target is getattr and hasattr(torch.Tensor, node.args[1])
        return record(node.graph, operator.call, (self, *args), kwargs, only_reads=is_method)

    def __getitem__(self, index: Any) -> Value:
        return record(inside(self)[0].graph, operator.getitem, (self, index), {}, only_reads=True)

    def __iter__(self) -> Iterator[Value]:
        if (count := unpacking(sys._getframe(1))) is None:
            _refuse()
        items = _apply(_unpack, self, count)
        return iter([items[index] for index in range(count)])


def _unpack(value: Iterable[Any], count: int) -> tuple[Any, ...]:
    items = tuple(islice(value, count + 1))
    if len(items) != count:
        amount = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{amount} values to unpack (expected {count})")
    return items


def _apply(function: Callable[..., Any], *operands: Any) -> Value:
    value = next(operand for operand in operands if type(operand) is Value)
    return record(inside(value)[0].graph, function, operands, {})


def _recorder(name: str, order: int = 1) -> Callable[..., Value]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: _apply(function, *operands[::order])


for _name in _ARITHMETIC.split():
    setattr(Value, f"__{_name}__", _recorder(_name))
    setattr(Value, f"__i{_name}__", _recorder(f"i{_name}"))
    setattr(Value, f"__r{_name}__", _recorder(_name, order=-1))
for _name in _OTHER_OPERATORS.split():
    setattr(Value, f"__{_name}__", _recorder(_name))


def record(graph: fx.Graph, target: Any, args: Any, kwargs: Any, only_reads: bool = False) -> Value:
    """A call to a function, or to the child that `target` names.

    A list or a dict goes only to what `only_reads` it: the trace would not see a change.
    """
    kind = "call_module" if isinstance(target, str) else "call_function"
    keywords = {name: argument(value, only_reads) for name, value in kwargs.items()}
    return Value(graph.create_node(kind, target, argument(args, only_reads), keywords, name="v"))


def argument(value: Any, may_be_mutable: bool) -> Any:
    """A copy with nodes in place of their proxies."""
    kind = type(value)
    if kind is Value:
        return inside(value)[0]
    if kind in _CONSTANTS:
        return value
    if kind is slice:
        return slice(*argument((value.start, value.stop, value.step), may_be_mutable))
    if kind is tuple or (kind is list and may_be_mutable):
        return kind(argument(item, may_be_mutable) for item in value)
    if kind is dict and may_be_mutable and all(type(key) is str for key in value):
        return {key: argument(item, may_be_mutable) for key, item in value.items()}
    raise Untraceable("it passes on a module, a function, or a container that may be changed")
