"""Specializes kernel source, which is plain Python, for one variant.

Some of its global names are placeholders: a compile-time constant such as `acc_t` or `VEC_SIZE`, or
an intrinsic such as `ld_cg`. The GPU compiler, the CPU compiler and the tests' simulator each bind
them their own way, and so all run the same source.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

_PACKAGE = __name__.removesuffix("jit.specialize")


class Placeholder:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *_: Any) -> Any:
        raise TypeError(f"{self.name} has a meaning only inside a built kernel")


def constant(name: str) -> Any:
    """Declare a value that is fixed when a variant is built."""
    return Placeholder(name)


def intrinsic(declaration: Callable[..., Any]) -> Any:
    """Declare, by signature and docstring, a function that each target supplies."""
    return Placeholder(declaration.__name__)


class Specializer:
    """Copies functions, and all that they call, with the placeholders bound.

    Most helpers come out the same in many variants. Specializers that are given one `shared` table
    use one copy of such a helper, which is then compiled only once.
    """

    def __init__(
        self,
        bindings: Mapping[str, Any],
        decorate: Callable[[FunctionType], Any],
        shared: dict[Any, Any] | None = None,
    ) -> None:
        self._bindings = bindings
        self._decorate = decorate
        self._helpers: dict[FunctionType, Any] = {}
        self._shared = {} if shared is None else shared

    def copy(self, function: Any) -> FunctionType:
        """`function` itself stays undecorated, so that the caller can make it a kernel."""
        scope = function.__globals__ | self._filled(function)
        return FunctionType(function.__code__, scope, function.__name__)

    def _filled(self, function: Any) -> dict[str, Any]:
        """Those of its globals that its copy has other values for."""
        scope = function.__globals__
        used = (name for name in function.__code__.co_names if name in scope)
        return {name: new for name in used if (new := self._fill(scope[name])) is not scope[name]}

    def _fill(self, value: Any) -> Any:
        if isinstance(value, Placeholder):
            value = self._bindings[value.name]
        if not _is_kernel_source(value):
            return value
        if value not in self._helpers:
            key = value, *self._filled(value).items()
            if key not in self._shared:
                self._shared[key] = self._decorate(self.copy(value))
            self._helpers[value] = self._shared[key]
        return self._helpers[value]


def _is_kernel_source(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__module__.startswith(_PACKAGE)
