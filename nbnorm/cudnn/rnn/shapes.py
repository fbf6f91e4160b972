"""An RNN's sizes, and the shapes that follow from them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...kernels import checks
from ...kernels.dtypes import FLOATS, Dtype
from ...kernels.errors import BackendError
from ...kernels.tensor.array import Array
from .. import arguments
from ..arguments import Shape

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}
DTYPES = ("float16", "float32", "float64")
MOST_STEPS = 65535


class Parameter(NamedTuple):
    """One entry of PyTorch's state dict: the matrices or biases of all gates, stacked."""

    key: str
    shape: Shape
    sweep: int  # layer * directions + direction
    recurrent: bool


class Architecture(NamedTuple):
    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    directions: int
    skips_input: bool
    dtype: Dtype

    def parameters(self) -> Iterator[Parameter]:
        """In PyTorch's order."""
        rows = GATES[self.mode] * self.hidden_size
        for sweep in range(self.num_layers * self.directions):
            layer, reverse = divmod(sweep, self.directions)
            suffix = f"_l{layer}{'_reverse' * reverse}"
            if layer or not self.skips_input:
                inputs = self.directions * self.hidden_size if layer else self.input_size
                yield Parameter(f"weight_ih{suffix}", (rows, inputs), sweep, False)
            yield Parameter(f"weight_hh{suffix}", (rows, self.hidden_size), sweep, True)
            yield Parameter(f"bias_ih{suffix}", (rows,), sweep, False)
            yield Parameter(f"bias_hh{suffix}", (rows,), sweep, True)

    def output_shape(self, steps: int, batch: int) -> Shape:
        return steps, batch, self.directions * self.hidden_size

    def state_shape(self, batch: int) -> Shape:
        return self.num_layers * self.directions, batch, self.hidden_size

    def checked_input(self, value: Any) -> Array:
        x = arguments.typed(value, "x", self.dtype, "the RNN")
        shape = x.layout.shape
        if len(shape) != 3 or shape[2] != self.input_size or x.layout.size == 0:
            raise ValueError(
                f"x must have shape (time, batch, {self.input_size}) and not be empty, got {shape}"
            )
        if shape[0] > MOST_STEPS:
            raise BackendError(
                f"cuDNN takes at most {MOST_STEPS} time steps, got {shape[0]}; split x, and pass "
                "the state on"
            )
        y, state = self.output_shape(*shape[:2]), self.state_shape(shape[1])
        arguments.countable({"x": shape, "y": y, "hy": state})
        return x

    def checked_states(self, batch: int, **values: Any) -> dict[str, Array | None]:
        """A hidden state and then a cell state, or their gradients; either may be None."""
        _, cell = values
        if self.mode != "lstm" and values[cell] is not None:
            raise ValueError(f"{cell} must be None, as mode {self.mode!r} has no cell state")
        states: dict[str, Array | None] = dict.fromkeys(values)
        for name, value in values.items():
            if value is not None:
                state = states[name] = arguments.typed(value, name, self.dtype, "the RNN")
                meaning = "(layers * directions, batch, hidden_size)"
                arguments.has_shape(state, name, self.state_shape(batch), meaning)
        return states


def architecture_of(
    mode: Any,
    input_size: Any,
    hidden_size: Any,
    num_layers: Any,
    bidirectional: Any,
    input_mode: Any,
    dtype: Any,
) -> Architecture:
    architecture = Architecture(
        checks.one_of(mode, "mode", GATES),
        arguments.integer(input_size, "input_size", 1),
        arguments.integer(hidden_size, "hidden_size", 1),
        arguments.integer(num_layers, "num_layers", 1),
        2 if checks.flag(bidirectional, "bidirectional") else 1,
        checks.one_of(input_mode, "input_mode", ("linear", "skip")) == "skip",
        _dtype(dtype),
    )
    if architecture.skips_input and input_size != hidden_size:
        raise ValueError(
            f"input_size must equal hidden_size, {hidden_size}, with input_mode='skip', "
            f"got {input_size}"
        )
    # Later layers are like the second.
    for parameter in architecture._replace(num_layers=min(num_layers, 2)).parameters():
        arguments.countable({parameter.key: parameter.shape}, "use a narrower RNN")
    return architecture


def checked_lengths(lengths: Any, steps: int, batch: int) -> Shape:
    if lengths is None:
        return (steps,) * batch
    on_gpu = hasattr(lengths, "__cuda_array_interface__")
    if not on_gpu and hasattr(lengths, "tolist"):
        lengths = lengths.tolist()
    if not isinstance(lengths, list | tuple | range):
        got = "a GPU array" if on_gpu else type(lengths).__name__
        raise TypeError(f"lengths must be a sequence of integers on the host, got {got}")
    if len(lengths) != batch:
        raise ValueError(
            f"lengths must have one value for each of x's {batch} sequences, got {len(lengths)}"
        )
    return tuple(arguments.integer(length, "each of lengths", 1, steps) for length in lengths)


def _dtype(value: Any) -> Dtype:
    try:
        name = None if value is None else np.dtype(value).name
    except TypeError:
        name = None
    if name not in DTYPES:
        raise TypeError(f"dtype must be one of {DTYPES}, got {value!r}")
    return FLOATS[name]
