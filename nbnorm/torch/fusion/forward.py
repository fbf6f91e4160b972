"""The forward of a module whose norms are fused with what follows them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from .._private import MODULES_ARE_KNOWN, saved_tensor_hooks
from ..copies import Attributes, Bound, loaded_first
from ..eligibility import PLAIN, only_overrides_functions, torch_is_watching
from .bytecode import Untraceable
from .chains import Fuser
from .guards import Guards, TraceGuards
from .restated import restated


class FusedTrace:
    """One trace of a module's forward, and the function that was made of it.

    `run(module, x)` is right while `holds(module)`, and may be called while `unobserved(module)`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.original = type(module).forward
        self.obstacle: str | None = None
        guards = TraceGuards(*(Guards(id(module)) for _ in TraceGuards._fields))
        simpler = restated(module, guards.traced)
        self.takes_list = simpler is not None
        self.fused: dict[str, str] = {}  # by the layer's name in the module; "" is the module's own
        try:
            if not MODULES_ARE_KNOWN:
                raise Untraceable("this torch keeps children or hooks in a way that is new to us")
            if hasattr(type(module), "__copy__"):
                raise Untraceable("it has a __copy__ of its own")
            self.run, self.fused = Fuser(module, guards).fuse(simpler or "forward")
        except Untraceable as error:
            self.obstacle = str(error)
        self.holds, self.unobserved = guards.traced.compile(), guards.observers.compile()


def fusion_of(module: nn.Module) -> FusedTrace | None:
    """An up-to-date one, or None if the module is not to be fused."""
    if type(state := module.__dict__) is not Attributes:
        return None
    if (fusion := state.fusion) is None or not fusion.holds(module):
        fusion = state.fusion = FusedTrace(module)
    return fusion


def _fusion_for(module: nn.Module, args: Any, kwargs: Any) -> FusedTrace | None:
    """None if this call must go to the stock forward."""
    # A checkpoint's two runs must save the same tensors in one order, and one may be observed.
    if torch_is_watching() or len(args) != 1 or kwargs or saved_tensor_hooks():
        return None
    is_list = type(x := args[0]) is list
    if type(x := x[0] if is_list and x else x) not in PLAIN and not only_overrides_functions(x):
        return None
    fusion = fusion_of(module)
    fits = fusion and fusion.fused and fusion.takes_list is is_list and fusion.unobserved(module)
    return fusion if fits else None


@loaded_first
class FusedForward(Bound):
    """Set as a module's `forward`, so that the module keeps its class. Pickles name it."""

    __name__ = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        if is_compiling():
            return type(module).forward(module, *args, **kwargs)
        fusion = _fusion_for(module, args, kwargs)
        return fusion.run(module, *args) if fusion else _stock_method(module)(*args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What accelerate wraps and binds again. It runs whichever module it is given."""
        original = type(self.__self__).forward

        @wraps(original)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            fusion = _fusion_for(module, args, kwargs)
            if fusion and fusion.original is original:
                return fusion.run(module, *args)
            return original(module, *args, **kwargs)

        return forward

    @property
    def __signature__(self) -> inspect.Signature:  # torch.export names its inputs by it
        return inspect.signature(_stock_method(self.__self__))

    @property
    def __code__(self) -> Any:  # and reports errors by this
        return type(self.__self__).forward.__code__


def _stock_method(module: nn.Module) -> Any:
    """What `module.forward` would be without us. A mock, for one, is not given the module."""
    kind = type(module)
    member = next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    return member.__get__(module, kind) if hasattr(type(member), "__get__") else member
