"""Other libraries' norm layers, which have a forward of their own, on our kernels.

Each class goes before the library's among the bases. It stands in only for the forward whose
fingerprint it has, and asks again on every call, since that may have been patched.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..spec import NormSpec, Operands
from ._private import constant_when_compiled, in_checkpoint
from .eligibility import PATCHED, in_memory, only_overrides_functions
from .fingerprints import fingerprint
from .functional import ours_or_torchs
from .modules import BatchNorm2d, GroupNorm, OnOurKernels, hand_back
from .ops.autograd import normalize
from .patches import batch_norm_is_stock, group_norm_is_stock, is_stock
from .sync import SyncBatchNorm, ranks_of

_ARITHMETIC = "reshape", "rsqrt", "__add__", "__sub__", "__mul__"  # of a frozen layer's forward


class Foreign(nn.Module):  # type: ignore[misc]
    FINGERPRINT: str
    LAYERS: tuple[type, ...] = ()  # ours, which go after the library's class among the bases

    def __prepare_scriptable__(self) -> nn.Module:
        return hand_back(self, "torch.jit.script")


class Activating(Foreign):
    """timm's layers end with two children."""

    def _activate(self, y: Tensor) -> Tensor:
        return self.act(self.drop(y))


class NormAct(Activating):
    """timm's `BatchNormAct2d`."""

    FINGERPRINT = "aa3a26c5bcdfcb0f"
    LAYERS = (BatchNorm2d,)

    def forward(self, x: Tensor) -> Tensor:
        ours = self.keep_when_compiled or not is_compiling()
        if ours and is_known(type(self)) and isinstance(x, Tensor) and x.ndim == 4:
            return self._activate(OnOurKernels.forward(self, x))
        return super().forward(x)

    def _on_our_kernels(self, x: Tensor, **fused: Any) -> Tensor | str:
        if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
            return OnOurKernels._on_our_kernels(self, x, **fused)
        return "for an input with these strides torch's result is contiguous, and ours is not"


class SyncedNormAct(Activating):
    """timm's `BatchNormAct2d`, after `sync=True`."""

    FINGERPRINT = NormAct.FINGERPRINT
    LAYERS = (SyncBatchNorm,)

    def forward(self, x: Tensor) -> Tensor:
        if has_its_forward(type(self)):
            return self._activate(SyncBatchNorm.forward(self, x))
        if ranks_of(self):
            raise RuntimeError(
                f"{type(self).__name__}.forward has been patched, and would not be synchronised"
            )
        return super().forward(x)


class SyncNormAct(Activating):
    """timm's `SyncBatchNormAct`. Its own forward reaches ours through `super()`."""

    FINGERPRINT = "00673156bbb97500"
    LAYERS = (SyncBatchNorm,)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class TimmGroupNorm(Foreign):
    """timm's `GroupNorm` and `GroupNorm1`. Their fast norm has casts of its own."""

    FINGERPRINT = "462c0a014c4fcc36"
    LAYERS = (GroupNorm,)

    def forward(self, x: Tensor) -> Tensor:
        if self._fast_norm or not is_known(type(self)):
            return super().forward(x)
        y = GroupNorm.forward(self, x)
        return self._activate(y) if isinstance(self, Activating) else y

    def _on_our_kernels(self, x: Tensor, **fused: Any) -> Tensor | str:
        return PATCHED if self._fast_norm else GroupNorm._on_our_kernels(self, x, **fused)


class GroupNormAct(TimmGroupNorm, Activating):
    """timm's `GroupNormAct` and `GroupNorm1Act`."""

    FINGERPRINT = "2b420138b34bcdd0"


class Frozen(Foreign):
    """torchvision's `FrozenBatchNorm2d`."""

    FINGERPRINT = "18df26ed245258ee"

    def forward(self, x: Tensor) -> Tensor:
        return ours_or_torchs("batch", x, self._whole_forward, super().forward)

    def _whole_forward(self, x: Tensor) -> Tensor | str:
        if isinstance(y := self._on_our_kernels(x) if is_known(type(self)) else PATCHED, str):
            return str(y)  # no warning of a `Refusal`, since this layer may broadcast
        return self._activate(y) if isinstance(self, Activating) else y

    def _eps(self) -> float:
        return self.eps

    def _on_our_kernels(
        self, x: Tensor, residual: Any = None, activation: Any = None, slope: float = 0.0
    ) -> Tensor | str:
        state = weight, _, _, var = self.weight, self.bias, self.running_mean, self.running_var
        if in_checkpoint():  # its other run may be watched, and must save the same tensors
            return "it is a frozen layer in a checkpoint"
        plain = all(map(in_memory, (x, *state))) and not only_overrides_functions(residual)
        if not plain or x.ndim != 4:
            return "it is given other than plain tensors, or an input without four axes"
        if any(each.dtype != weight.dtype or each.requires_grad for each in state):
            return "its buffers have two dtypes, or require a gradient"
        if weight.itemsize == 2 and torch.is_autocast_enabled(x.device.type):
            return "autocast widens the rsqrt of its half buffers"
        x = x.to(torch.promote_types(x.dtype, weight.dtype))  # as its product with the scale is
        inputs = [each for each in (x, residual) if each is not None]
        records = torch.is_grad_enabled() and any(getattr(t, "requires_grad", 0) for t in inputs)
        if records and activation not in (None, "relu"):
            return "that activation's backward would need x, which a frozen layer does not keep"
        with torch.no_grad():
            spec = NormSpec("batch", False, 0.0, self._eps(), activation, slope)
            y = normalize(spec, Operands(x, *state, residual))
        if isinstance(y, str) or not records:
            return y
        scale = weight * (var + self._eps()).rsqrt()
        return NbnormFrozenBatchNorm.apply((y, scale, activation), *inputs)


class FrozenAct(Frozen, Activating):
    """timm's `FrozenBatchNormAct2d`."""

    FINGERPRINT = "1bd2779f528d11c6"


class FrozenWithFixedEps(Frozen):
    """`DetrFrozenBatchNorm2d`, and its many copies in transformers."""

    FINGERPRINT = "82a6210881c3bfbc"

    def _eps(self) -> float:
        return 1e-5


class NbnormFrozenBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """Like the layer that it stands in for, it does not keep x, which would double the memory."""

    @staticmethod
    def forward(ctx: Any, results: tuple[Tensor, Tensor, str | None], *inputs: Tensor) -> Tensor:
        y, scale, activation = results
        ctx.save_for_backward(scale, y if activation else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        scale, y = ctx.saved_tensors
        dz = dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)
        return (None, dz * scale.reshape(-1, 1, 1), dz)[: len(ctx.needs_input_grad)]


def stand_in_for(kind: Any) -> type | None:
    """The class of ours that computes what this one's forward does."""
    if kind.__call__ is not nn.Module.__call__:
        return None
    if issubclass(kind, nn.SyncBatchNorm):
        # Its `super()` must lead straight to torch's forward.
        between = kind.__mro__[: kind.__mro__.index(nn.SyncBatchNorm)]
        choices: list[type[Foreign]] = [SyncNormAct] * (
            sum("forward" in vars(base) for base in between) == 1
        )
    elif issubclass(kind, nn.BatchNorm2d):
        choices = [NormAct]
    elif issubclass(kind, nn.GroupNorm):
        choices = [TimmGroupNorm, GroupNormAct]
    else:  # to spare the fingerprint of every module in a model
        reads = getattr(getattr(kind.forward, "__code__", None), "co_names", ())
        choices = [Frozen, FrozenAct, FrozenWithFixedEps] if "running_var" in reads else []
    return next((ours for ours in choices if _stands_in(ours, kind.forward)), None)


@constant_when_compiled
def is_known(kind: Any) -> bool:
    """Does a converted class still have the forward that it was converted for?"""
    return _stands_in(kind, super(Foreign, kind).forward)


@constant_when_compiled
def has_its_forward(kind: Any) -> bool:
    """As `is_known`, whether or not the functions that it calls are patched."""
    return fingerprint(super(Foreign, kind).forward) == kind.FINGERPRINT


def _stands_in(ours: type[Foreign], forward: Any) -> bool:
    if fingerprint(forward) != ours.FINGERPRINT:
        return False
    if issubclass(ours, Frozen):
        return all(is_stock(Tensor, name) for name in _ARITHMETIC)
    stock = group_norm_is_stock() if issubclass(ours, TimmGroupNorm) else batch_norm_is_stock()
    return stock and forward.__globals__.get("F") is nn.functional
