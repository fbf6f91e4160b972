"""Conditions that are gathered while a forward is traced, and tested on every call."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from inspect import getattr_static
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .._private import CALL_OVERRIDES, HOOKS
from ..patches import is_stock

MISSING: Any = object()
FEW_BASES = 4  # to look in each of more costs more than a failed `hasattr`
_NAME = re.compile(r"\bo\d+")

Test = Callable[[nn.Module], bool]


class Guards:
    """They become one Python expression, since a loop over them would cost several times more.

    They do not refer to the fused module, `root`, which would then be in a reference cycle.
    """

    def __init__(self, root: int) -> None:
        self.root = root  # its id
        self.position = 0  # in the graph, of the node that the next conditions must hold for
        self._conditions: defaultdict[int, list[str]] = defaultdict(list)
        self._objects: dict[str, Any] = {}

    def require(self, condition: str, *objects: Any) -> None:
        """`condition` is source, with `{}` for each object."""
        self._conditions[self.position].append(condition.format(*map(self._name, objects)))

    def extend(self, others: "Guards") -> None:
        for conditions in others._conditions.values():
            self._conditions[self.position] += conditions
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

    def stays_stock(self, owner: Any, *names: str) -> bool:
        """Are those of the names that exist torch's own? They must stay so."""
        return all(
            self.attribute(owner, name) is MISSING or is_stock(owner, name) for name in names
        )

    def no_hooks(self, module: nn.Module) -> None:
        self._require_of_state(module, "not state[{!r}]", HOOKS)

    def no_overrides(self, module: nn.Module) -> None:
        self._require_of_state(module, "not state.get({!r})", CALL_OVERRIDES)

    def compile(self, positions: Iterable[int] | None = None) -> Test:
        """A function of the root that says whether the conditions at these positions hold."""
        chosen = self._conditions if positions is None else positions
        conditions = dict.fromkeys(each for at in chosen for each in self._conditions.get(at, ()))
        source = " and ".join(conditions) or "True"
        places = {name: f"o{i}" for i, name in enumerate(dict.fromkeys(_NAME.findall(source)))}
        source = _NAME.sub(lambda name: places[name[0]], source)
        function = _function(f"lambda {', '.join([*places.values(), 'root'])}: {source}")
        return partial(function, *map(self._objects.get, places))

    def _require_of_state(self, module: nn.Module, test: str, names: tuple[str, ...]) -> None:
        """A module's attributes are quicker to read from its `__dict__`."""
        tests = "(state := {}.__dict__) is not None", *map(test.format, names)
        self.require(" and ".join(tests), module)

    def _name(self, value: Any) -> str:
        if id(value) == self.root:
            return "root"
        self._objects[name := f"o{id(value)}"] = value
        return name


class TraceGuards(NamedTuple):
    """All that a fused forward depends on."""

    traced: Guards  # if one fails, the forward is traced again
    late: Guards  # those of them that are read after a call, which might change them
    observers: Guards  # if one fails, a hook or a patch would miss a call, so this one is not fused


@lru_cache(maxsize=256)
def _function(source: str) -> Callable[..., bool]:
    """A model's like modules share one, which so stays in the processor's cache."""
    return eval(compile(source, "<guards>", "eval"), {"MISSING": MISSING})
