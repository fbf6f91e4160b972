"""Each batch norm that is timed, behind the same two calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from nbnorm.kernels import checks
from nbnorm.kernels.places import place_of

import nbnorm
from nbnorm.backends import Choice
from nbnorm.cudnn.normalization import PERSISTENT, SPATIAL, Normalization

MOMENTUM, EPS = 0.1, 1e-5
aten = torch.ops.aten


class Layer(NamedTuple):
    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any


class Contestant(NamedTuple):
    forward: Callable[[Any, Layer], tuple[Any, Any]]  # (x, layer) -> y, state
    backward: Callable[
        [Any, Any, Layer, Any], tuple[Any, ...]
    ]  # (x, dy, layer, state) -> 3 gradients


def ours(backend: Choice) -> Contestant:
    def forward(x: Any, layer: Layer) -> tuple[Any, Any]:
        return nbnorm.batch_norm(x, **layer._asdict(), backend=backend)

    def backward(x: Any, dy: Any, layer: Layer, saved: nbnorm.Saved) -> tuple[Any, ...]:
        gradients = nbnorm.batch_norm_backward(dy, saved)
        return gradients.dx, gradients.dweight, gradients.dbias

    return Contestant(forward, backward)


def bare_cudnn(mode: int) -> Contestant:
    """cuDNN's own launches, without the one in which our back end copies the weight."""

    def forward(x: Any, layer: Layer) -> tuple[Any, Any]:
        y, mean, invstd = map(torch.empty_like, (x, layer.weight, layer.weight))
        array, layout = checks.tensor(x, 1)
        with place_of(array) as place:
            reserve = Normalization(place, layout, mode).train(
                array.address,
                y.data_ptr(),
                layer.weight.data_ptr(),
                layer.bias.data_ptr(),
                MOMENTUM,
                (layer.running_mean.data_ptr(), layer.running_var.data_ptr()),
                EPS,
                (mean.data_ptr(), invstd.data_ptr()),
            )
        return y, (mean, invstd, reserve)

    def backward(x: Any, dy: Any, layer: Layer, state: Any) -> tuple[Any, ...]:
        mean, invstd, reserve = state
        dx, dweight, dbias = map(torch.empty_like, (x, layer.weight, layer.weight))
        array, layout = checks.tensor(x, 1)
        with place_of(array) as place:
            Normalization(place, layout, mode).backward(
                array.address,
                dy.data_ptr(),
                dx.data_ptr(),
                layer.weight.data_ptr(),
                (dweight.data_ptr(), dbias.data_ptr()),
                EPS,
                (mean.data_ptr(), invstd.data_ptr()),
                reserve,
            )
        return dx, dweight, dbias

    return Contestant(forward, backward)


def _torch_cudnn_forward(x: Any, layer: Layer) -> tuple[Any, Any]:
    y, *state = aten.cudnn_batch_norm(x, *layer, True, MOMENTUM, EPS)
    return y, state


def _torch_cudnn_backward(x: Any, dy: Any, layer: Layer, state: Any) -> tuple[Any, ...]:
    mean, invstd, reserve = state
    return aten.cudnn_batch_norm_backward(
        x, dy, layer.weight, *layer[2:], mean, invstd, EPS, reserve
    )


def _native_forward(x: Any, layer: Layer) -> tuple[Any, Any]:
    y, *state = aten.native_batch_norm(x, *layer, True, MOMENTUM, EPS)
    return y, state


def _native_backward(x: Any, dy: Any, layer: Layer, state: Any) -> tuple[Any, ...]:
    wanted = [True] * 3
    return aten.native_batch_norm_backward(
        dy, x, layer.weight, *layer[2:], *state, True, EPS, wanted
    )


NATIVE = Contestant(_native_forward, _native_backward)
CONTESTANTS = {
    "nbnorm": ours("cuda"),
    "cudnn spatial": bare_cudnn(SPATIAL),
    "cudnn persistent": bare_cudnn(PERSISTENT),
    "cudnn by torch": Contestant(_torch_cudnn_forward, _torch_cudnn_backward),
    "torch native": NATIVE,
}
