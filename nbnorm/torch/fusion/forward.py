"""The forward of a module whose norms are fused with what follows them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from .._private import MODULES_ARE_KNOWN, in_checkpoint
from ..copies import PLAN, Bound
from ..dispatch import PLAIN, torch_is_watching
from ..foreign import Activating
from ..guards import Guards
from .bytecode import Untraceable
from .codegen import function_of
from .patterns import Chain, Fuser
from .restated import restated
from .tracing import trace


class Plan:
    """A module's fused forward. It is right while `holds()`, and may run while `unobserved()`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.original = module, type(module).forward
        self.chains: list[Chain] = []
        self.obstacle: str | None = None
        self._forward: Callable[..., Any]
        self.run: Callable[[Any], Any] = self._run_the_graph
        guards, late, observers = Guards(), Guards(), Guards()
        simpler = restated(module, guards)
        self.takes_list = simpler is not None
        try:
            if not MODULES_ARE_KNOWN:
                raise Untraceable("this torch keeps children or hooks in a way that is new to us")
            if hasattr(type(module), "__copy__"):
                raise Untraceable("it has a __copy__ of its own")
            method = simpler or "forward"
            graph = None if isinstance(module, Activating) else trace(module, guards, late, method)
        except Untraceable as error:
            self.obstacle = str(error)
        else:
            fuser = Fuser(module, guards, late, observers)
            if graph is None:
                self.chains = fuser.own_chain()
                if self.chains:  # no other code runs, so nothing can change meanwhile
                    self.run = self.chains[0].run
            else:
                self.chains = fuser.fuse(graph)
                fuser.check_after_user_code(graph, self._check)
                self._forward = function_of(graph, module)
        self.holds, self.unobserved = guards.compile(), observers.compile()
        self._held = late.compile()

    def _run_the_graph(self, x: Any) -> Any:
        y = self._forward(self.chains, x)
        if not self._held():
            self._check()
        return y

    def _check(self) -> None:
        if not (self._held() and self.unobserved()):
            raise RuntimeError(
                f"an attribute or hook of a fused {type(self.module).__name__} changed during its "
                "forward, which had been traced with the old value; convert it without fuse=True"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy traces again when it is first called


def plan_of(module: nn.Module) -> Plan | None:
    """An up-to-date plan, or None if the module is not to be fused."""
    state = module.__dict__
    if PLAN not in state:
        return None
    plan = state[PLAN]
    if plan is None or plan.module is not module or not plan.holds():
        plan = state[PLAN] = Plan(module)
    return plan


def _plan_for(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
    """None if this call must go to the stock forward."""
    if torch_is_watching() or len(args) != 1 or kwargs:
        return None
    is_list = type(x := args[0]) is list
    if type(x[0] if is_list and x else x) not in PLAIN:
        return None
    if in_checkpoint():  # its two runs must save the same tensors, and the other may be observed
        return None
    plan = plan_of(module)
    fits = plan and plan.chains and plan.takes_list is is_list and plan.unobserved()
    return plan if fits else None


class FusedForward(Bound):
    """Set as a module's `forward`, so that the module keeps its class. Pickles name it."""

    __name__ = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        if is_compiling():
            return type(module).forward(module, *args, **kwargs)
        plan = _plan_for(module, args, kwargs)
        return plan.run(args[0]) if plan else _stock_method(module)(*args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What accelerate wraps and binds again. It runs whichever module it is given."""
        original = type(self.__self__).forward

        @wraps(original)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            plan = _plan_for(module, args, kwargs)
            if plan and plan.original is original:
                return plan.run(args[0])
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
