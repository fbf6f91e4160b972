"""One module's forward as a torch.fx graph, in which its children are opaque calls.

fx's own tracer silently fixes whatever Python decided: a random draw, a global, `with no_grad()`.
Here the forward sees only its input, its children, torch's functions and the module's scalar
attributes. The first three are recorded rather than run, the last are reported, and anything
else raises.
"""

from __future__ import annotations

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import fx, nn

_SCALARS = (bool, int, float, str, type(None))
_SIDE_EFFECTS = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
_MAY_BE_NONE = ("grad", "grad_fn", "_base")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul")
_IN_PLACE_BITWISE = ("iand", "ior", "ixor", "ilshift", "irshift")


class Untraceable(Exception):
    """The forward does something that a graph would not repeat."""


def trace(module: nn.Module, scalars: dict[str, Any]) -> fx.Graph:
    """The graph of `module(x)`. It holds while the attributes put in `scalars` do not change."""
    if isinstance(module, fx.GraphModule):  # nor could it be pickled with a forward of ours
        raise Untraceable("it is written anew whenever its graph is edited")
    tracer = _Tracer(fx.Graph())
    x = tracer.create_proxy("placeholder", "x", (), {})
    try:
        y = tracer.confine(type(module).forward)(_stand_in(module, tracer, scalars), x)
        tracer.graph.output(tracer.create_arg(y))
    except Exception as error:  # the user's code can fail on a stand-in in any way
        raise Untraceable(f"{type(error).__name__}: {error}") from error
    return tracer.graph


class _Value(fx.Proxy):  # type: ignore[misc]
    """fx's own proxy records `a += b` as `a + b`, which other names for `a` would not see."""

    def __getattr__(self, name: str) -> Any:
        if name in _MAY_BE_NONE:
            raise Untraceable(f"it reads a tensor's {name}")
        if name.startswith("_") or not inspect.isdatadescriptor(getattr(torch.Tensor, name, None)):
            return super().__getattr__(name)
        # fx would read it where it is first used, by when the tensor may have changed.
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __str__(self) -> NoReturn:
        raise Untraceable("it makes text of a value")


def _recorder(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: a.tracer.create_proxy("call_function", function, (a, b), {})


for _name in _IN_PLACE + _IN_PLACE_BITWISE:
    setattr(_Value, f"__{_name}__", _recorder(getattr(operator, _name)))


class _Tracer(fx.proxy.GraphAppendingTracer):  # type: ignore[misc]
    def proxy(self, node: fx.Node) -> _Value:
        return _Value(node, self)

    def confine(self, function: Any) -> FunctionType:
        """The function with no builtins, and no globals but stand-ins for torch's modules."""
        code = function.__code__
        if code.co_freevars:
            raise Untraceable("it uses a closure, a decorator or super()")
        _check_code(code)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        if not all(type(value) in _SCALARS for value in defaults):
            raise Untraceable("it has a default that is not a scalar")
        visible = {
            name: _Library(value, self)
            for name, value in function.__globals__.items()
            if _is_torchs(value)
        }
        confined = FunctionType(code, {**visible, "__builtins__": {}}, None, function.__defaults__)
        confined.__kwdefaults__ = function.__kwdefaults__
        return confined


def _check_code(code: CodeType) -> None:
    """Refuses what a stand-in would not notice, in inner functions too."""
    if code.co_exceptiontable:
        raise Untraceable("it uses `with` or `try`")
    for before, step in pairwise(dis.get_instructions(code)):
        if step.opname in _SIDE_EFFECTS:
            raise Untraceable("it assigns to an attribute or a global, or imports")
        if step.opname == "IS_OP" and before.opname != "LOAD_CONST":
            raise Untraceable("it uses `is` with other than None, True or False")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _check_code(constant)


def _is_torchs(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"


class _Call:
    """A child or a function of torch's. It can be called, and nothing else."""

    def __init__(self, tracer: _Tracer, kind: str, target: Any) -> None:
        self._tracer, self._kind, self._target = tracer, kind, target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._kind == "call_module" and _holds_mutable((*args, *kwargs.values())):
            raise Untraceable(f"it gives {self._target} a list or a dict, which that may change")
        return self._tracer.create_proxy(self._kind, self._target, args, kwargs)

    def __bool__(self) -> bool:
        raise Untraceable(f"it asks whether {self._target} is empty")


def _holds_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_mutable, value))
    return isinstance(value, (list, dict))


class _Library:
    def __init__(self, module: ModuleType, tracer: _Tracer) -> None:
        self._module, self._tracer = module, tracer

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if _is_torchs(value):
            return _Library(value, self._tracer)
        if isinstance(value, torch.dtype):
            return value
        if not callable(value):
            raise Untraceable(f"it reads {self._module.__name__}.{name}")
        return _Call(self._tracer, "call_function", value)


def _stand_in(module: nn.Module, tracer: _Tracer, scalars: dict[str, Any]) -> Any:
    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            value = getattr(module, name)
            if type(value) in _SCALARS:
                scalars[name] = value
                return value
            if module._modules.get(name) is value:
                return _Call(tracer, "call_module", name)
            if isinstance(value, MethodType) and value.__self__ is module:
                return MethodType(tracer.confine(value.__func__), self)
            raise Untraceable(f"it reads self.{name}, a {type(value).__name__}")

        def __iter__(self) -> Iterator[_Call]:
            if type(module).__iter__ is not nn.Sequential.__iter__:
                raise Untraceable("it iterates over self")
            return (_Call(tracer, "call_module", name) for name in module._modules)

    return StandIn()
