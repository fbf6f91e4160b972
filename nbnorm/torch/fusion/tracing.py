"""One module's forward as a torch.fx graph, in which its children are opaque calls.

fx's own tracer silently fixes whatever Python decided: a random draw, a global, `with no_grad()`.
Here the forward sees only its input, its children, its methods, torch's functions and the module's
scalar attributes. Each is read without running any code and leaves a guard. Anything else raises.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from .._private import CHILDREN, REGISTRIES
from ..patches import is_stock
from ..patterns import activation_call
from . import bytecode
from .bytecode import Untraceable
from .guards import MISSING, Guards, TraceGuards
from .proxies import SCALARS, Callee, Namespace, Value, argument, inside, record


def trace(
    module: nn.Module,
    guards: TraceGuards,
    method: str | Callable[..., Any] = "forward",
    after_a_call: bool = False,
) -> fx.Graph:
    """The graph of `module.forward(x)`, or another method, which is right while the guards hold."""
    if isinstance(module, fx.GraphModule):
        raise Untraceable("it is written anew whenever its graph is edited")
    tracer = _Tracer(module, guards.traced, guards.late, after_a_call)
    try:
        function = guards.traced.member(tracer.kind, method) if isinstance(method, str) else method
        y = tracer.method(function)(Value(tracer.input))
        tracer.graph.output(argument(y, may_be_mutable=True))
        return tracer.graph
    except Untraceable:
        raise
    except NameError as error:
        raise Untraceable(f"it uses `{error.name}`") from error
    except Exception as error:  # the user's code can fail on a proxy in any way
        raise Untraceable(f"{type(error).__name__}: {error}") from error
    finally:
        vars(tracer).clear()  # it is in a reference cycle, and would keep the module alive


class _Tracer:
    def __init__(self, module: nn.Module, guards: Guards, late: Guards, called: bool) -> None:
        self._module, self._guards, self._late, self._called = module, guards, late, called
        self._self = Namespace(self._attribute, self._children)
        self.kind, self.graph = guards.class_of(module), fx.Graph()
        self.input = self.graph.placeholder("x")

    def method(self, function: Any) -> Callee:
        """The function with no builtins, and no globals but proxies for torch's modules."""
        if type(function) is not FunctionType:
            raise Untraceable("it uses a property, or a method that is not a plain function")
        reads = bytecode.check(self._guards.attribute(function, "__code__"))
        visible: dict[str, Any] = {"__builtins__": {}}
        for name in reads.global_names:
            if _is_torchs(value := self._guards.item(function.__globals__, name)):
                visible[name] = self._library(value)
        confined = FunctionType(function.__code__, visible)
        confined.__defaults__, confined.__kwdefaults__ = self._defaults(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(confined).bind(self._self, *args, **kwargs).arguments
            for name in reads.compared:
                if type(given.get(name)) is Value and inside(given[name])[0] is not self.input:
                    raise Untraceable(f"it uses `is` on {name}, the result of a call")
            return confined(self._self, *args, **kwargs)

        return Callee(call)

    def _defaults(self, function: FunctionType) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional = self._guards.attribute(function, "__defaults__") or ()
        table = self._guards.attribute(function, "__kwdefaults__") or {}
        keywords = {name: self._guards.item(table, name) for name in table}
        if not all(type(value) in SCALARS for value in (*positional, *keywords.values())):
            raise Untraceable("it has a default that is not a scalar")
        return positional, keywords

    def _library(self, library: ModuleType) -> Namespace:
        def attribute(name: str) -> Any:
            value = self._guards.item(vars(library), name)
            if _is_torchs(value):
                return self._library(value)
            if type(value) is torch.dtype:
                return value
            if not callable(value):
                raise Untraceable(f"it reads {library.__name__}.{name}")
            computes = library in (torch, nn.functional) and is_stock(library, name)
            return self._recorded(value, only_reads=computes)

        return Namespace(attribute)

    def _recorded(self, target: Any, only_reads: bool = False) -> Callee:
        return Callee(lambda *args, **kwargs: record(self.graph, target, args, kwargs, only_reads))

    def _attribute(self, name: str) -> Any:
        """Python's search for `self.name`, as far as it can go without running code."""
        if self._guards.attribute(self.kind, "__getattribute__") is not object.__getattribute__:
            raise Untraceable("it has a __getattribute__ of its own")
        value = shared = self._guards.member(self.kind, name)
        if self._is_late():
            self._late.member(self.kind, name)
        if shared is not MISSING and type(shared) not in (*SCALARS, FunctionType):
            raise Untraceable(f"it reads self.{name}, a {type(shared).__name__}")
        if (own := self._entry("__dict__", name)) is not MISSING:
            value = own
        elif type(shared) is FunctionType:
            return self.method(shared)
        elif shared is MISSING and self._guards.stays_stock(self.kind, "__getattr__"):
            for registry in REGISTRIES:
                if (value := self._entry(registry, name)) is not MISSING:
                    if registry == CHILDREN and value is not None:
                        return self._recorded(name)
                    break
        if activation_call(value, (self.input,), {}) and type(value) is not str and value is own:
            return self._recorded(value)
        if type(value) not in SCALARS:
            raise Untraceable(f"it reads self.{name}, which is not a scalar, a child or a method")
        return value

    def _entry(self, table: str, name: str) -> Any:
        place = f"{{}}.{table}", self._module, getattr(self._module, table), name
        if self._is_late() or self._called:
            self._late.entry(*place)
        return self._guards.entry(*place)

    def _is_late(self) -> bool:
        """Has the forward made a call? The late guards now go before its next one."""
        self._late.position = len(self.graph.nodes)
        return self._late.position > 1

    def _children(self) -> Iterator[Callee]:
        iterate = self._guards.attribute(self.kind, "__iter__")
        if iterate is not nn.Sequential.__iter__ or not is_stock(nn.Sequential, "__iter__"):
            raise Untraceable("it iterates over self")
        names = list(getattr(self._module, CHILDREN))
        self._guards.require(f"list({{}}.{CHILDREN}) == {{}}", self._module, names)
        for name in names:
            if self._entry(CHILDREN, name) is None:
                raise Untraceable(f"its child {name} is None")
            yield self._recorded(name)


def _is_torchs(value: Any) -> bool:
    return type(value) is ModuleType and value.__name__.partition(".")[0] == "torch"
