"""cuDNN's RNN calls, on arrays that have been checked."""

from dataclasses import dataclass
from typing import Any

from ...kernels.dtypes import BYTE
from ...kernels.tensor.array import Array
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import TensorLayout, row_major
from ..arguments import Shape
from ..buffers import readable, zeroed
from ..library import load
from .descriptors import INFERENCE, TRAINING, Network, Sequences

ADD_TO_GRADIENT = 0  # the only mode that cuDNN implements
LENGTHS_ON_DEVICE = None  # cuDNN 9 takes them from the descriptors


@dataclass(frozen=True, eq=False, repr=False)
class RNNSaved:
    """What `RNN.backward` needs. It refers to x, hx, cx, y and the weights, and copies none."""

    network: Network
    sequences: Sequences
    padded: bool
    weights: Array
    x: Array
    y: Array
    hx: Array
    cx: Array | None
    reserve: Array


@dataclass(frozen=True, eq=False)
class RNNGradients:
    """`dcx` is None except for an LSTM. `dweights`, if asked for, is laid out like the weights."""

    dx: Any
    dhx: Any
    dcx: Any
    dweights: Any


def forward(
    ctx: ExecutionContext,
    network: Network,
    weights: Array,
    x: Array,
    hx: Array | None,
    cx: Array | None,
    lengths: Shape,
    training: bool,
) -> tuple[Any, Any, Any, RNNSaved | None]:
    library, architecture = load(), network.architecture
    handle, mode = library.handle(ctx), TRAINING if training else INFERENCE
    sequences = Sequences(handle, network, lengths, mode)
    steps, batch, _ = x.layout.shape
    padded, has_cell = min(lengths) < steps, architecture.mode == "lstm"
    state = row_major(architecture.state_shape(batch), architecture.dtype)
    output = row_major(architecture.output_shape(steps, batch), architecture.dtype)

    weights, x = _contiguous(ctx, weights), _contiguous(ctx, x)
    hx, cx = _or_zeros(ctx, hx, state), _or_zeros(ctx, cx, state) if has_cell else None
    y = zeroed(ctx, ctx.empty(output)) if padded else ctx.empty(output)
    hy, cy = ctx.empty(state), ctx.empty(state) if has_cell else None
    reserve = ctx.temporary(row_major((sequences.reserve_bytes,), BYTE))
    library.call(
        "cudnnRNNForward",
        *(handle, network.pointer, mode, LENGTHS_ON_DEVICE),
        *(sequences.x.pointer, x.address, sequences.y.pointer, y.address),
        *(sequences.state.pointer, hx.address, hy.address),
        *(sequences.state.pointer, _address(cx), _address(cy)),
        *(network.weight_bytes, weights.address),
        *(sequences.workspace_bytes, ctx.scratch(sequences.workspace_bytes)),
        *(sequences.reserve_bytes, reserve.address),
    )
    saved = RNNSaved(network, sequences, padded, weights, x, y, hx, cx, reserve)
    return y.native, hy.native, _native(cy), saved if training else None


def backward(
    ctx: ExecutionContext,
    saved: RNNSaved,
    dy: Array,
    dhy: Array | None,
    dcy: Array | None,
    of_weights: bool,
) -> RNNGradients:
    library, network, sequences = load(), saved.network, saved.sequences
    handle, has_cell = library.handle(ctx), saved.cx is not None
    state = row_major(saved.hx.layout.shape, saved.hx.layout.dtype)

    dy, dhy = _contiguous(ctx, dy), _or_zeros(ctx, dhy, state)
    dcy = _or_zeros(ctx, dcy, state) if has_cell else None
    dx = zeroed(ctx, ctx.empty(saved.x.layout)) if saved.padded else ctx.empty(saved.x.layout)
    dhx, dcx = ctx.empty(state), ctx.empty(state) if has_cell else None
    reserve = ctx.temporary(saved.reserve.layout)  # both calls write to it
    ctx.copy(reserve, saved.reserve)
    spaces = (
        *(sequences.workspace_bytes, ctx.scratch(sequences.workspace_bytes)),
        *(sequences.reserve_bytes, reserve.address),
    )
    library.call(
        "cudnnRNNBackwardData_v8",
        *(handle, network.pointer, LENGTHS_ON_DEVICE),
        *(sequences.y.pointer, saved.y.address, dy.address, sequences.x.pointer, dx.address),
        *(sequences.state.pointer, saved.hx.address, dhy.address, dhx.address),
        *(sequences.state.pointer, _address(saved.cx), _address(dcy), _address(dcx)),
        *(network.weight_bytes, saved.weights.address, *spaces),
    )
    dweights = None
    if of_weights:
        dweights = zeroed(ctx, ctx.empty(saved.weights.layout))
        library.call(
            "cudnnRNNBackwardWeights_v8",
            *(handle, network.pointer, ADD_TO_GRADIENT, LENGTHS_ON_DEVICE),
            *(sequences.x.pointer, saved.x.address, sequences.state.pointer, saved.hx.address),
            *(sequences.y.pointer, saved.y.address),
            *(network.weight_bytes, dweights.address, *spaces),
        )
    return RNNGradients(dx.native, dhx.native, _native(dcx), _native(dweights))


def _contiguous(ctx: ExecutionContext, array: Array) -> Array:
    return readable(ctx, array, row_major(array.layout.shape, array.layout.dtype))


def _or_zeros(ctx: ExecutionContext, array: Array | None, layout: TensorLayout) -> Array:
    return zeroed(ctx, ctx.temporary(layout)) if array is None else readable(ctx, array, layout)


def _address(array: Array | None) -> int | None:
    return None if array is None else array.address


def _native(array: Array | None) -> Any:
    return None if array is None else array.native
