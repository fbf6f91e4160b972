"""Conditions that are gathered once and tested on every call."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from inspect import getattr_static
from types import FunctionType
from typing import Any

MISSING: Any = object()
FEW_BASES = 4  # to look in each of more costs more than a failed `hasattr`
_NAME = re.compile(r"\bo\d+")


class Guards:
    """They become one Python expression, since a loop over them would cost several times more."""

    def __init__(self) -> None:
        self._conditions: list[str] = []
        self._objects: dict[str, Any] = {}

    def require(self, condition: str, *objects: Any) -> None:
        """`condition` is source, with `{}` for each object."""
        self._conditions.append(condition.format(*map(self._name, objects)))

    def extend(self, others: "Guards") -> None:
        self._conditions += others._conditions
        self._objects |= others._objects

    def item(self, table: Any, name: str) -> Any:
        """The entry in a live namespace, or `MISSING`. It must stay so."""
        return self.entry("{}", table, table, name)

    def entry(self, path: str, owner: Any, table: Any, name: str) -> Any:
        """Like `item`, for a table that may be replaced: `path` leads to it from its owner."""
        value = table.get(name, MISSING)
        if value is MISSING:
            self.require(f"{{}} not in {path}", name, owner)
        else:
            self.require(f"{path}.get({{}}, MISSING) is {{}}", owner, name, value)
        return value

    def class_of(self, instance: Any) -> type:
        self.require("type({}) is {}", instance, type(instance))
        return type(instance)

    def member(self, kind: type, name: str) -> Any:
        """What a class or a base other than `object` defines, with no descriptor run."""
        if len(kind.__mro__) > FEW_BASES and getattr_static(kind, name, MISSING) is MISSING:
            self.require("not hasattr({}, {})", kind, name)
            return MISSING
        self.require("{}.__mro__ is {}", kind, kind.__mro__)
        for base in kind.__mro__[:-1]:
            if (value := self.item(vars(base), name)) is not MISSING:
                return value
        return MISSING

    def attribute(self, owner: Any, name: str) -> Any:
        """Of a class or a Python module. If it is a function, its code must stay too."""
        value = getattr(owner, name, MISSING)
        if value is MISSING:
            self.require("not hasattr({}, {})", owner, name)
        else:
            self.require(f"{{}}.{name} is {{}}", owner, value)
        if type(value) is FunctionType:
            self.require("{}.__code__ is {}", value, value.__code__)
        return value

    def compile(self) -> Callable[[], bool]:
        """A function that says whether all the conditions hold."""
        source = " and ".join(dict.fromkeys(self._conditions)) or "True"
        places = {name: f"o{i}" for i, name in enumerate(dict.fromkeys(_NAME.findall(source)))}
        source = _NAME.sub(lambda name: places[name[0]], source)
        function = _function(f"lambda {', '.join(places.values())}: {source}")
        return partial(function, *map(self._objects.get, places))

    def _name(self, value: Any) -> str:
        self._objects[name := f"o{id(value)}"] = value
        return name


@lru_cache(maxsize=256)
def _function(source: str) -> Callable[..., bool]:
    """A model's like modules share one, which so stays in the processor's cache."""
    return eval(compile(source, "<guards>", "eval"), {"MISSING": MISSING})
