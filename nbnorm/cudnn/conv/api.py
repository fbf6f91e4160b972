"""Convolution, as deep learning means it (the filter is not flipped), and its two gradients."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack

from ...kernels import add_bias, checks
from ...kernels.tensor.array import Array
from ...kernels.tensor.context import context_of
from .. import arguments
from ..arguments import Shape
from ..buffers import readable, usable, zeroed
from ..graph.autotune import execute
from ..graph.engines import Rules
from ..library import load
from .operation import IDS, ConvComputation
from .shapes import geometry_of, is_channels_last, layout_in_order, shape_argument


class Options(TypedDict, total=False):
    stride: int | Sequence[int]
    padding: int | Sequence[int]
    dilation: int | Sequence[int]
    groups: int
    autotune: bool
    deterministic: bool
    tensor_cores: Literal["auto", "always", "never"]
    workspace_limit: int


DEFAULTS: Options = {
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
    "autotune": False,
    "deterministic": False,
    "tensor_cores": "auto",
    "workspace_limit": 2**31,
}


def convolution_forward(
    x: Any, w: Any, bias: Any = None, *, out: Any = None, **options: Unpack[Options]
) -> Any:
    """Return y, of shape (batch, filters, ...), in x's memory order.

    Args:
        x: (batch, channels, ...), with 1 to 3 spatial axes.
        w: (filters, channels / groups, ...), of x's dtype.
        bias: one value for each filter.
        out: receives the result, and is returned. It may not overlap another argument.
        stride, padding, dilation: an integer, or one for each spatial axis; 1, 0 and 1 by default.
        groups: each of this many sets of filters sees its own share of the channels.
        autotune: the first call for a computation times the algorithms, and waits for the device.
        deterministic: the same bits on every run. It overrides `autotune`.
        tensor_cores: "auto" allows them, and so TF32 for float32; "never" does not.
        workspace_limit: the most bytes of scratch that an algorithm may ask for; 2 GiB by default.

    Example:
        >>> import cupy as cp
        >>> x, w = cp.ones((8, 3, 32, 32), "float32"), cp.ones((16, 3, 3, 3), "float32")
        >>> convolution_forward(x, w, stride=2, padding=1).shape
        (8, 16, 16, 16)
    """
    data = checks.floats(x, "x")
    filters = arguments.typed(w, "w", data.layout.dtype, "x")
    given = {"x": data, "w": filters}
    return _compute("y", given, data.layout.shape, filters.layout.shape, bias, out, options)


def convolution_backward_data(
    dy: Any,
    w: Any,
    x_shape: Sequence[int],
    bias: Any = None,
    *,
    out: Any = None,
    **options: Unpack[Options],
) -> Any:
    """Return dx, in dy's memory order: the transposed convolution of dy.

    `bias` has one value for each of dx's channels. The options are `convolution_forward`'s.

    Example:
        >>> import cupy as cp
        >>> dy, w = cp.ones((8, 16, 16, 16), "float32"), cp.ones((16, 3, 3, 3), "float32")
        >>> convolution_backward_data(dy, w, (8, 3, 32, 32), stride=2, padding=1).shape
        (8, 3, 32, 32)
    """
    gradient = checks.floats(dy, "dy")
    filters = arguments.typed(w, "w", gradient.layout.dtype, "dy")
    given, shape = {"dy": gradient, "w": filters}, shape_argument(x_shape, "x_shape")
    return _compute("x", given, shape, filters.layout.shape, bias, out, options)


def convolution_backward_filter(
    x: Any, dy: Any, w_shape: Sequence[int], *, out: Any = None, **options: Unpack[Options]
) -> Any:
    """Return dw, in x's memory order. The options are `convolution_forward`'s.

    Example:
        >>> import cupy as cp
        >>> x, dy = cp.ones((8, 3, 32, 32), "float32"), cp.ones((8, 16, 16, 16), "float32")
        >>> convolution_backward_filter(x, dy, (16, 3, 3, 3), stride=2, padding=1).shape
        (16, 3, 3, 3)
    """
    data = checks.floats(x, "x")
    given = {"x": data, "dy": arguments.typed(dy, "dy", data.layout.dtype, "x")}
    shape = shape_argument(w_shape, "w_shape")
    return _compute("w", given, data.layout.shape, shape, None, out, options)


def _compute(
    written: str,
    given: dict[str, Array],
    x_shape: Shape,
    w_shape: Shape,
    bias: Any,
    out: Any,
    options: Options,
) -> Any:
    """Of x, w and y, or their gradients, two are given. The first decides the result's kind."""
    if unknown := sorted(options.keys() - DEFAULTS.keys()):
        raise TypeError(f"the options are {', '.join(DEFAULTS)}, got {', '.join(unknown)}")
    options = DEFAULTS | options
    rules = _rules(options)
    geometry = geometry_of(
        *(x_shape, w_shape),
        *(options["stride"], options["padding"], options["dilation"], options["groups"]),
    )
    shapes = {"x": geometry.x, "w": geometry.w, "y": geometry.y}
    if "dy" in given:
        meaning = f"that of y for x of shape {x_shape} and w of shape {w_shape}"
        arguments.has_shape(given["dy"], "dy", geometry.y, meaning)
    (leader_name, leader), _ = given.items()
    dtype = leader.layout.dtype
    bias = None if bias is None else _bias(bias, shapes[written])
    target = None if out is None else arguments.typed(out, "out", dtype, leader_name)
    if target is not None:
        arguments.has_shape(target, "out", shapes[written], "that of the result")
    checks.outputs({"out": target}, {**given, "bias": bias})
    arguments.countable(shapes)
    load()
    arguments.on_one_gpu({**given, "bias": bias, "out": target})

    channels_last = is_channels_last(
        *(array.layout for array in (*given.values(), target) if array)
    )
    computation = ConvComputation(written, geometry, dtype, channels_last)
    inputs = {name.removeprefix("d"): array for name, array in given.items()}
    result = _run(computation, rules, inputs, target)
    if bias is not None and result.layout.size:
        # `out` may be of another library, whose stream does not wait for the convolution.
        foreign = result.foreign or result.library != leader.library
        add_bias(replace(result, library=leader.library, foreign=foreign), bias)
    return result.native if out is None else out


def _run(
    computation: ConvComputation, rules: Rules, inputs: dict[str, Array], out: Array | None
) -> Array:
    layouts = {
        name: layout_in_order(
            getattr(computation.geometry, name), computation.dtype, computation.channels_last
        )
        for name in "xwy"
    }
    layout = layouts[computation.written]
    uses = *inputs.values(), out
    with context_of(next(iter(inputs.values())), uses, {"out": out}) as ctx:
        result = out or ctx.empty(layout)
        if layout.size == 0:
            return result
        target = result if usable(result, layout) else ctx.temporary(layout)
        if layouts["x"].size == 0:  # the filter's gradient over an empty batch
            zeroed(ctx, target)
        else:
            arrays = {name: readable(ctx, array, layouts[name]) for name, array in inputs.items()}
            arrays[computation.written] = target
            addresses = (arrays[name].address for name in layouts)
            execute(ctx, computation, rules, dict(zip(IDS, addresses, strict=True)))
        if target is not result:
            ctx.copy(result, target)
    return result


def _rules(options: Options) -> Rules:
    deterministic = checks.flag(options["deterministic"], "deterministic")
    return Rules(
        # Timing could choose differently in the next process.
        autotune=checks.flag(options["autotune"], "autotune") and not deterministic,
        deterministic=deterministic,
        tensor_cores=arguments.allows_tensor_cores(options["tensor_cores"]),
        workspace_limit=arguments.integer(
            options["workspace_limit"], "workspace_limit", 0, sys.maxsize
        ),
    )


def _bias(value: Any, result_shape: Shape) -> Array:
    bias = checks.floats(value, "bias")
    if bias.layout.size != result_shape[1]:
        raise ValueError(
            f"bias must have one value for each of the result's {result_shape[1]} channels, "
            f"got shape {bias.layout.shape}"
        )
    return bias
