"""Turns each norm of a traced forward, with its add and activation, into one call: a chain."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._private import BUFFER_TABLE, CALL_METHODS, CHILDREN, GLOBAL_HOOKS, BatchNormBase
from ..copies import Bound
from ..eligibility import SUBCLASS, in_memory, torch_is_watching, unwrapped
from ..foreign import (
    Activating,
    Foreign,
    Frozen,
    NormAct,
    SyncedNormAct,
    SyncNormAct,
    TimmGroupNorm,
    is_known,
)
from ..modules import STOCK_CLASSES, StandIn
from ..patterns import IDENTITY, ActivationCall, Match, fusion_name, match
from ..subclasses import Interception
from ..sync import SyncBatchNorm
from .codegen import function_of
from .epilogues import activation_of_method, activation_of_node
from .guards import Test, TraceGuards
from .tracing import trace

_MAKE_NEW_TENSORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_IN_A_SHORTCUT = (*_MAKE_NEW_TENSORS, nn.AvgPool2d, nn.Identity)  # before its norm
_ADD_METHODS = ("__add__", "__iadd__", "__radd__")
_OUR_FORWARDS, _OUR_CALL = (StandIn.forward, SyncBatchNorm.forward), StandIn.__call__
_FOREIGN_FORWARDS = [
    kind.forward for kind in (NormAct, SyncedNormAct, SyncNormAct, TimmGroupNorm, Frozen)
]

Step = Callable[[Any, Any], Any]  # of the value so far, and the residual


@dataclass(slots=True, eq=False)
class Chain:
    layer: nn.Module
    activation: ActivationCall
    adds: bool
    residual_is_first: bool  # then the sum is laid out like the residual, and ours like x
    changes_residual: bool  # as written, the sum overwrites it
    unfused: list[Step]

    def run(self, x: Any, residual: Any = None) -> Any:
        # The parent's code may have begun to watch.
        if not torch_is_watching() and (not self.adds or self._can_add(x, residual)):
            name, slope = self.activation.name, self.activation.slope
            y = self.layer._on_our_kernels(x, residual=residual, activation=name, slope=slope)
            if not isinstance(y, str):
                return y
            if y is SUBCLASS and not self.changes_residual:
                mode, finish = Interception(self.activation, residual), self._steps(1, residual)
                return self.layer._intercepted(x, mode, finish)
        return self._steps(0, residual)(x)

    def _steps(self, first: int, residual: Any) -> Callable[[Any], Any]:
        return partial(reduce, lambda y, step: step(y, residual), self.unfused[first:])

    def _can_add(self, x: Any, residual: Any) -> bool:
        if not (isinstance(residual, Tensor) and self.residual_is_first):
            return residual is not None
        x, residual = unwrapped(x), unwrapped(residual)
        return in_memory(x) and in_memory(residual) and x.stride() == residual.stride()


def _run_own(activation: ActivationCall, layer: nn.Module, x: Any) -> Any:
    """The chain of a layer that ends with its own activation."""
    y = layer._on_our_kernels(x, activation=activation.name, slope=activation.slope)
    if y is SUBCLASS:
        return layer._intercepted(x, Interception(activation), layer._activate)
    return type(layer).forward(layer, x) if isinstance(y, str) else y


def _check(tests: list[Test], module: nn.Module) -> None:
    for holds in tests:
        if not holds(module):
            raise RuntimeError(
                f"an attribute or hook of a fused {type(module).__name__} changed during its "
                "forward, which had been traced with the old value; convert it without fuse=True"
            )


class Fuser:
    def __init__(self, parent: nn.Module, guards: TraceGuards) -> None:
        self._parent, self._guards = parent, guards
        self._traced, self._observers = guards.traced, guards.observers
        self._children = getattr(parent, CHILDREN)
        self._no_global_hooks()

    def fuse(self, method: Any) -> tuple[Callable[..., Any], dict[str, str]]:
        """The method as a function of the parent and x, and what each layer is fused with."""
        if isinstance(self._parent, Activating):
            return self._fuse_own_activation()
        graph = trace(self._parent, self._guards, method)
        nodes, callees, fused = list(graph.nodes), dict(self._children), {}
        with graph.inserting_before():
            parent = graph.placeholder("parent")

        def insert(function: Any, before: fx.Node, *inputs: fx.Node) -> fx.Node:
            callees[name := f"added.{len(callees)}"] = function  # no child's name has a dot
            with graph.inserting_before(before):
                return graph.create_node("call_module", name, inputs, name="v")

        late, observers, after_user_code = self._guards.late, self._observers, []
        absorbed: set[fx.Node] = set()
        for position, node in enumerate(nodes):
            if (child := self._child(node)) is None:
                continue
            late.position = observers.position = position
            self._traced.class_of(child)
            observers.no_hooks(child)  # any might change what the trace has read
            if found := self._match(node):
                x, (*head, (name, _)) = node.args[0], self._parts(node).items()
                for _, module in head:
                    x = insert(module, node, x)
                inputs = filter(None, (x, found.residual))
                chain = insert(self._chain(found).run, found.nodes[-1], *inputs)
                found.nodes[-1].replace_all_uses_with(chain)
                fused[name] = fusion_name(bool(found.add), found.activation.name)
                absorbed.update(found.nodes)
                for each in reversed(found.nodes):
                    graph.erase_node(each)
            elif node not in absorbed and not all(map(_is_stock_layer, child.modules())):
                self._no_global_hooks(position + 1)
                after_user_code.append(position + 1)
        # A child of the user's may change what the forward relies on, up to the next such child.
        for start, stop in pairwise([*after_user_code, len(nodes)]):
            tests = [each.compile(range(start, stop)) for each in (late, observers)]
            insert(partial(_check, tests), nodes[start - 1].next, parent)
        insert(partial(_check, [late.compile()]), nodes[-1], parent)
        return function_of(graph, callees, type(self._parent).__name__), fused

    def _fuse_own_activation(self) -> tuple[Callable[..., Any], dict[str, str]]:
        kind: Any = self._traced.class_of(self._parent)
        for child in self._parent.children():
            self._traced.class_of(child)
        call = activation_of_method(self._parent, "_activate", self._guards)
        fused = {"": call.name} if call and call.name and self._has_our_forward(kind) else {}
        return partial(_run_own, call or IDENTITY), fused

    def _no_global_hooks(self, position: int = 0) -> None:
        self._observers.position = position
        for name in GLOBAL_HOOKS:
            self._observers.require(f"not {{}}.{name}", nn.modules.module)

    def _child(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self._children.get(node.target) if is_call else None

    def _parts(self, node: fx.Node) -> dict[str, Any]:
        """The child that a node calls, by its name. A synchronised shortcut gives its own children.

        The block's last layer may not wait for such a shortcut, so the shortcut's layer is fused.
        """
        child = self._child(node)
        parts = getattr(child, CHILDREN) if type(child) is nn.Sequential else {}
        *head, last = parts.values() or [None]
        if not isinstance(last, SyncBatchNorm) or any(type(m) not in _IN_A_SHORTCUT for m in head):
            return {node.target: child}
        self._traced.require(f"list({{}}.{CHILDREN}.items()) == {{}}", child, list(parts.items()))
        for module in parts.values():
            self._traced.class_of(module)
            self._observers.no_hooks(module)
        if not (self._is_unpatched(child) and self._traced.stays_stock(nn.Sequential, "__iter__")):
            return {node.target: child}
        return {f"{node.target}.{name}": module for name, module in parts.items()}

    def _layer(self, node: fx.Node) -> Any:
        """The last module that a node runs."""
        return list(self._parts(node).values())[-1]

    def _match(self, start: fx.Node) -> Match | None:
        layer = self._layer(start)
        if type(layer) not in STOCK_CLASSES or isinstance(layer, Activating):
            return None
        if len(start.args) != 1 or start.kwargs or not isinstance(start.args[0], fx.Node):
            return None
        activation_of = partial(activation_of_node, parent=self._parent, guards=self._guards)
        found = match(start, activation_of, self._allows)
        fuses = found.activation.name and self._is_unpatched(layer) and self._may_delay(found.nodes)
        return found if fuses else None

    def _allows(self, found: Match) -> bool:
        *_, previous, last = found.nodes
        if found.last_step == "activation":
            return not found.add or last.prev is previous  # or the residual might change meanwhile
        if found.last_step != "add":
            return False
        if _changes_residual(found) and not self._is_private(found.residual):
            return False
        stays_stock = self._traced.stays_stock
        return stays_stock(torch, "add") and stays_stock(Tensor, *_ADD_METHODS)

    def _is_private(self, node: fx.Node) -> bool:
        """Is it a synchronised layer's result, with one reader? Others may go by several names."""
        layer = self._child(node)
        is_ours = isinstance(layer, SyncBatchNorm) and not isinstance(layer, Activating)
        return is_ours and len(node.users) == 1 and self._is_unpatched(layer)

    def _chain(self, found: Match) -> Chain:
        residual_is_first = found.add is not None and found.add.args[0] is found.residual

        def step(node: fx.Node) -> Step:
            function, (_, *args), kwargs = self._layer(node), node.args, dict(node.kwargs)
            function = node.target if function is None else function
            if node is not found.add:
                return lambda y, _: function(y, *args, **kwargs)
            return (lambda y, residual: function(residual, y)) if residual_is_first else function

        layer, steps = self._layer(found.nodes[0]), list(map(step, found.nodes))
        return Chain(
            layer=layer,
            activation=found.activation,
            adds=bool(found.add),
            residual_is_first=residual_is_first,
            changes_residual=_changes_residual(found),
            unfused=steps,
        )

    def _may_delay(self, nodes: tuple[fx.Node, ...]) -> bool:
        """The layer will run where the activation did: after a ResNet's shortcut, say.

        What it is moved past must be unable to change its input or its state. A synchronised layer
        is moved past nothing, or its gathers would be out of step with those of an unfused rank.
        """
        passed = layer = nodes[0]
        source = self._child(layer.args[0])
        while (passed := passed.next) is not nodes[-1]:
            if passed in nodes:
                continue
            if isinstance(self._layer(layer), nn.SyncBatchNorm):
                return False
            private = type(source) in _MAKE_NEW_TENSORS and len(layer.args[0].users) == 1
            if not (private and self._is_unpatched(source)) or self._child(passed) is None:
                return False
            for module in self._child(passed).modules():
                children = list(getattr(module, CHILDREN).values())
                self._traced.require(f"list({{}}.{CHILDREN}.values()) == {{}}", module, children)
                self._observers.no_hooks(module)
                if not self._leaves_alone(module, self._child(layer)):
                    return False
        return True

    def _leaves_alone(self, module: nn.Module, layer: nn.Module) -> bool:
        """It runs only torch's code, on buffers of its own."""
        kind = self._traced.class_of(module)
        if module is layer or not _is_stock_layer(module):
            return False
        self._observers.require("isinstance({}.__dict__.get('forward'), {})", module, Bound | None)
        if isinstance(module, Foreign) and not self._has_our_forward(kind):
            return False
        if isinstance(module, Frozen):
            return True
        if not isinstance(module, BatchNormBase | StandIn):
            stock = self._traced.stays_stock(kind, "forward", *CALL_METHODS)
            if not (stock and getattr(module, BUFFER_TABLE)):
                return stock
        self._observers.require("{}({}, {})", _apart, module, layer)
        return _apart(module, layer)

    def _is_unpatched(self, module: nn.Module) -> bool:
        """Does calling it do what torch wrote for its class?"""
        kind, guards = type(module), self._traced
        self._observers.no_overrides(module)
        if kind not in STOCK_CLASSES:
            return guards.stays_stock(kind, "forward", *CALL_METHODS)
        if issubclass(kind, Foreign):
            ours = self._has_our_forward(kind)
        else:
            ours = guards.attribute(kind, "forward") in _OUR_FORWARDS
        if not issubclass(kind, StandIn):
            return ours and guards.stays_stock(kind, *CALL_METHODS)
        ours = ours and guards.attribute(kind, "__call__") is _OUR_CALL
        return ours and guards.stays_stock(STOCK_CLASSES[kind], *CALL_METHODS)

    def _has_our_forward(self, kind: type[Foreign]) -> bool:
        self._observers.require("{}({})", is_known, kind)
        return self._traced.attribute(kind, "forward") in _FOREIGN_FORWARDS


def _changes_residual(found: Match) -> bool:
    add = found.add
    return add is not None and add.target is operator.iadd and add.args[0] is found.residual


def _is_stock_layer(module: nn.Module) -> bool:
    return type(module) in STOCK_CLASSES or type(module).__module__.startswith("torch.nn.modules.")


def _apart(first: nn.Module, second: nn.Module) -> bool:
    theirs = {id(buffer) for buffer in getattr(second, BUFFER_TABLE).values() if buffer is not None}
    return theirs.isdisjoint(map(id, getattr(first, BUFFER_TABLE).values()))
