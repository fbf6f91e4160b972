"""An eager call of any norm on our kernels, as one node of torch's autograd."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ...spec import NormSpec, Operands
from .. import _private
from .._private import increment_versions, saved_tensor_hooks
from ..eligibility import Refusal, in_memory, obstacle, readable, torch_is_watching
from . import depthwise
from .double_backward import differentiable_backward, without_a_derivative
from .hooks import as_torch_saves, obstacle_under_hooks
from .launches import GRADIENTS, ForwardInfo, first_backward, first_forward, replay
from .layouts import bytes_needed, in_a_usual_layout
from .ranks import joint_backward, joint_forward


def normalize(spec: NormSpec, operands: Operands) -> Tensor | str:
    """y, with a gradient. Or else the reason why the call is one for torch, with nothing written.

    Call it only if not `torch_is_watching()`.
    """
    x, counter = operands.x, operands.num_batches_tracked
    if (hooks := saved_tensor_hooks()) and (reason := obstacle_under_hooks(spec, operands)):
        return reason
    try:
        key = spec, x.shape
    except (AttributeError, RuntimeError):  # no tensor, or a nested one
        key = None
    try:
        if results := replay(key, operands):
            if counter is not None:  # torch's batch norm does not count its other writes
                increment_versions((counter,))
            elif spec.norm == "instance" and spec.training and operands.running_mean is not None:
                increment_versions((operands.running_mean, operands.running_var))
        elif reason := obstacle(spec, operands):
            return reason
        elif spec.norm != "batch" and (usual := in_a_usual_layout(x)) is not x:
            return normalize(spec, operands._replace(x=usual))
        else:
            results = first_forward(spec, operands)
    except (TypeError, ValueError) as error:
        _refuse_freed(operands)
        return Refusal(error)
    if not is_grad_enabled():
        return results[0]
    if operands.filters is not None:
        return depthwise.attach(x, operands.weight, operands.bias, operands.filters, results)
    x = as_torch_saves(spec.norm, x) if hooks else x
    return attach(x, operands.weight, operands.bias, operands.residual, results)


def normalize_jointly(spec: NormSpec, operands: Operands) -> Tensor:
    """`normalize` for a spec with ranks. It cannot step aside, since torch's collectives differ."""
    results = joint_forward(spec, operands)
    if operands.num_batches_tracked is not None:
        increment_versions((operands.num_batches_tracked,))
    return attach(operands.x, operands.weight, operands.bias, operands.residual, results)


def _refuse_freed(operands: Operands) -> None:
    """Offloaders free and shrink storage. That would crash torch's norm, so it is not passed on."""
    for name, tensor in operands._asdict().items():
        if in_memory(tensor) and (held := len(tensor.untyped_storage())) < bytes_needed(tensor):
            raise RuntimeError(
                f"{'input' if name == 'x' else name} has {held} bytes of storage, too few for its "
                f"shape {tuple(tensor.shape)}; was it freed or offloaded?"
            ) from None


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """Its forward only records work that has been started: the GPU need not wait for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, results: Any) -> Tensor:
        y, ctx.table, mask, info = results
        ctx.info = info
        # Not a `Saved`: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(x, weight, bias if info.spec.activation else None, mask)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mask = ctx.saved_tensors
        if not (is_grad_enabled() or torch_is_watching() or ctx.info.spec.ranks) and (
            gradients := replay(ctx.info, (x, ctx.table.data_ptr(), mask, dy))
        ):
            return gradients
        # A compiled step may call backward, and compiled autograd traces it.
        slowly = _never_compiled if is_dynamo_compiling() or ctx.info.spec.ranks else _backward
        return slowly(ctx.info, ctx.table, dy, x, weight, bias, mask)


def _backward(
    info: ForwardInfo, table: Tensor, dy: Tensor, x: Tensor, weight: Any, bias: Any, mask: Any
) -> tuple[Tensor | None, ...]:
    spec, settings = info.spec, info.settings
    if spec.ranks:
        with torch.no_grad():
            gradients = joint_backward(info, x, table, mask, readable(dy, "the gradient"))
        return without_a_derivative(gradients, (dy, x, weight)) if is_grad_enabled() else gradients
    if in_memory(dy) and in_memory(x) and not (is_grad_enabled() or torch_is_watching()):
        return first_backward(info, info, x, table, mask, dy)
    dresidual = None
    if settings.had_residual:  # only the kernels can read their mask
        gradients = first_backward(info, info, x, table, mask, torch.ones_like(x))
        slope = gradients[GRADIENTS.index("dresidual")]
        dy = dresidual = torch.where(slope == 0, 0, dy) * slope
        spec = spec._replace(activation=None)
    dx, dweight, dbias = differentiable_backward(spec, Operands(x, weight, bias), table, dy)
    dweight = None if settings.weight is None else dweight.reshape(settings.weight.shape)
    dbias = None if settings.bias is None else dbias.reshape(settings.bias.shape)
    return dx, dweight, dbias, dresidual, None


_never_compiled = _private.never_compiled(_backward)
_private.call_backward_directly(NbnormBatchNorm)
attach = _private.bare_apply(NbnormBatchNorm)  # calls under torch.func never come here
