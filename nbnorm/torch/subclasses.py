"""Tensor subclasses that override only `__torch_function__`, such as MONAI's `MetaTensor`.

The override must see the calls that the stock model makes. It decides the result's class and
metadata, and it may handle a call itself. So those calls are made, and a torch function mode
catches each one where the override passes it on to torch.

To fuse, the norm's call already does the add and the activation, and their own calls do nothing.
That is right only while the override passes each call on and reads no value in between. If it does
anything else, the values are put right and that call is made again.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..spec import NormSpec, Operands
from ._private import was_written
from .eligibility import PLAIN, in_memory, kind_of, unwrapped
from .ops.autograd import normalize
from .patterns import IDENTITY, TORCHS_NORMS, ActivationCall, activation_call, records_of

_ADDS_IN_PLACE = {Tensor.add_, Tensor.__iadd__}
_ADDS = {torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, *_ADDS_IN_PLACE}
_READ_NO_VALUE = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_cpu")),
}
_NOT_TO_FUSE: WeakSet[type] = WeakSet()  # their overrides have done more than pass a call on


class _ValuesRead(BaseException):
    """Ends an override before it sees values that torch would not have given it."""


class Interception(TorchFunctionMode):  # type: ignore[misc]
    """Inside, torch's norm runs on our kernels, with the add and the activation that follow it."""

    def __init__(self, activation: ActivationCall = IDENTITY, residual: Any = None) -> None:
        super().__init__()
        self.activation, self.residual = activation, unwrapped(residual)
        self.reason: str | None = "its input's class handles the norm itself"  # None if ours ran
        self.fused = False
        steps = {"norm": True, "add": residual is not None, "activation": activation.name}
        self._steps = [step for step, present in steps.items() if present]  # those still to come
        self._y: Any = None  # the fused result
        self._plain_norm: Callable[[], Any] | None = None  # set while y is ahead of the steps
        self._overriders: list[Any] = []  # set while their overrides run
        self._passed_on = self._repeats_norm = False

    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, overriders = kwargs or {}, [kind for kind in kinds if kind not in PLAIN]
        step = self._step_of(function, args, kwargs)
        if step and self._overriders and overriders:  # passed on to yet another override
            step = "read" if self._plain_norm else None
        if step == "read" and self._overriders:
            raise _ValuesRead
        if step == "read":
            self._unfuse()
        if step in (None, "read"):
            return function(*args, **kwargs)
        if self._overriders:
            return self._take(step, function, args, kwargs)
        if overriders:
            y = self._through(overriders, step, partial(self._ask, function, kinds, args, kwargs))
        else:
            y = self._take(step, function, args, kwargs)
        self._steps = [each for each in self._steps if each != step]
        if not self._steps:
            self._plain_norm = None
        return y

    def _step_of(self, function: Any, args: Any, kwargs: Any) -> str | None:
        """The step that a call is; or "read" for another use of y, or None for one unrelated."""
        if function in TORCHS_NORMS and "norm" in self._steps:
            return "read" if self._plain_norm else "norm"
        if not self._plain_norm or function in _READ_NO_VALUE:
            return None
        if not any(_same(each, self._y) for each in _flattened([*args, *kwargs.values()])):
            return None
        due = self._steps[0]
        if due == "add" and function in _ADDS and len(args) == 2 and not kwargs:
            return due if any(_same(each, self.residual) for each in args) else "read"
        if (call := activation_call(function, args, kwargs)) and call.name is None:
            return "identity"
        same = call and (call.name, call.slope) == (self.activation.name, self.activation.slope)
        return due if same and due == "activation" else "read"

    def _through(self, overriders: list[Any], step: str | None, ask: Callable[[], Any]) -> Any:
        """What the overrides make of a step."""
        self._overriders, self._passed_on = overriders, False
        try:
            with suppress(_ValuesRead):
                y = ask()
                if not self._plain_norm or (self._passed_on and self._is_untouched(y)):
                    return y
            _NOT_TO_FUSE.update(overriders)
            self._unfuse()
            self._repeats_norm = step == "norm"
            return ask()
        finally:
            self._overriders = []

    def _ask(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        with self:  # torch leaves a mode while the mode handles a call
            for kind in self._overriders:
                y = kind.__torch_function__(function, kinds, args, kwargs)
                if y is not NotImplemented:
                    return y
        raise TypeError(f"no implementation found for {function} on {self._overriders}")

    def _is_untouched(self, y: Any) -> bool:
        """An override can hide what it does from modes."""
        return _same(y, self._y) and (self._y.is_inference() or not was_written(self._y))

    def _take(self, step: str | None, function: Any, args: Any, kwargs: Any) -> Any:
        """In place of torch's function."""
        self._passed_on = True
        if step != "norm":
            call = activation_call(function, args, kwargs)
            returns_input = function in _ADDS_IN_PLACE or (
                call and (call.in_place or not call.name)
            )
            return args[0] if returns_input else self._y
        if self._repeats_norm:  # the running statistics have been updated
            self._repeats_norm = False
            return self._y
        spec, given = records_of(function, args, kwargs)
        operands = Operands(*map(unwrapped, given))
        y = self._y if self._fuse(spec, operands) else normalize(spec, operands)
        self.reason = y if isinstance(y, str) else None
        return function(*args, **kwargs) if isinstance(y, str) else y

    def _fuse(self, spec: NormSpec, operands: Operands) -> bool:
        if len(self._steps) == 1 or not _NOT_TO_FUSE.isdisjoint(self._overriders):
            return False
        whole = spec._replace(activation=self.activation.name, negative_slope=self.activation.slope)
        if isinstance(y := normalize(whole, operands._replace(residual=self.residual)), str):
            return False
        if spec.training:
            operands = operands._replace(running_mean=None, running_var=None)
        self._y, self._plain_norm, self.fused = y, partial(normalize, spec, operands), True
        return True

    def _unfuse(self) -> None:
        """Gives y, and so each alias of it, the values that the steps so far would have."""
        if plain_norm := self._plain_norm:
            added = self.residual is not None and "add" not in self._steps
            self._y.copy_(plain_norm() + self.residual if added else plain_norm())
            self._plain_norm, self.fused = None, False


def _same(value: Any, plain: Tensor) -> bool:
    """Is it that tensor, under any class?"""
    if not in_memory(value := unwrapped(value)) or value.data_ptr() != plain.data_ptr():
        return False
    return kind_of(value) == kind_of(plain) and value.stride() == plain.stride()


def _flattened(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if isinstance(value, list | tuple) else (value,)
