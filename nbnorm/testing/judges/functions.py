"""Someone else's norm as plain functions: what each is given, and what it returns."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..findings import Script
from ..generate.scope import some_of
from ..problem import Problem

Function = Callable[..., Any]
ROLES = ("forward", "backward", "inference", "update")
RUNNING = ("running_mean", "running_var")
SAVED = ("mean", "invstd", "var")


class Call(NamedTuple):
    """Inputs are named as the case's arrays, the problem's fields, or an earlier call's outputs."""

    name: str
    function: Function
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Functions:
    """`homes` says where they are, as module:name, if they cannot say so themselves."""

    def __init__(
        self,
        functions: dict[str, Function | None],
        saved: Sequence[str] = (),
        homes: dict[str, str] | None = None,
    ) -> None:
        self._functions = {role: each for role, each in functions.items() if each is not None}
        for role, function in self._functions.items():
            if not callable(function):
                raise TypeError(f"{role} must be a function, got {type(function).__name__}")
        if not self._functions:
            raise TypeError("forward must be a function unless another is given, got NoneType")
        if saved not in ((), []):
            some_of(saved, "saved", SAVED)
            if "forward" not in self._functions:
                raise ValueError("saved must go with a forward, which returns it")
        self._saved, self._homes = tuple(saved), homes

    def calls(self, problem: Problem) -> list[Call]:
        x = ("x", "num_groups") if problem.norm == "group" else ("x",)
        bias = ("bias",) if problem.activation else ()  # the activation's input depends on it
        signatures: dict[str, tuple[tuple[str, ...], tuple[str, ...]]]
        signatures = {"inference": (("x", "weight", "bias", *RUNNING, "eps"), ("y",))}
        if problem.training:
            gradients = ("dx", "dweight", "dbias")
            signatures = {
                "forward": ((*x, "weight", "bias", "eps"), ("y", *self._saved)),
                "backward": (("dy", *x, "weight", *bias, *self._saved, "eps"), gradients),
                "update": (("x", *RUNNING, "momentum"), RUNNING),
            }
        present = (role for role in signatures if role in self._functions)
        return [Call(role, self._functions[role], *signatures[role]) for role in present]

    def script(self) -> Script:
        imports = [
            line
            for role, function in self._functions.items()
            for line in import_as(role, self._homes[role] if self._homes else home_of(function))
        ]
        arguments = [f"{role}={role}" for role in self._functions]
        return Script(tuple(imports), (*arguments, *[f"saved={self._saved}"] * bool(self._saved)))


def modes_of(roles: Sequence[str], norm: str) -> tuple[bool, ...]:
    """The values of `training` that these functions can be judged for."""
    for role in ("inference", "update"):
        if norm == "group" and role in roles:
            raise ValueError(f"{role} must be left out for group norm, which tracks no statistics")
    return tuple(dict.fromkeys(role != "inference" for role in roles))


def import_as(alias: str, home: str) -> list[str]:
    module, _, name = home.partition(":")
    if not module:
        return [f"# Define {alias} here: it cannot be imported."]
    if "." in name:
        return [f"import {module}", f"{alias} = {module}.{name}"]
    return [f"from {module} import {name}" + f" as {alias}" * (name != alias)]


def home_of(function: Function) -> str:
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    found = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if found else ""
