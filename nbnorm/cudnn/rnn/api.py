"""Recurrent networks."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ...devices import Device, host_copy
from ...kernels import checks
from ...kernels.tensor.array import Array, as_array
from ...kernels.tensor.context import CuPyContext, context_of
from .. import arguments
from ..library import load
from . import passes
from .descriptors import Network
from .passes import RNNGradients, RNNSaved
from .shapes import architecture_of, checked_lengths
from .weights import find_slots, flatten


class RNN:
    """Layers of recurrent cells on the current GPU, with PyTorch's formulas and parameter names.

    Args:
        mode: the cell: "relu", "tanh", "lstm" or "gru".
        bidirectional: each layer also runs backwards in time, and joins its two outputs.
        dtype: float16, float32 or float64.
        input_mode: with "skip", the first layer has no input matrices: each gate gets x itself.
        tensor_cores: "auto" allows them, and so TF32 for float32; "never" does not.
        seed: for the first weights, which are uniform within 1 / sqrt(hidden_size) of zero.

    Attributes:
        weights: every parameter, in one flat CuPy array. `split` names its parts.

    Example:
        >>> import cupy as cp
        >>> rnn = RNN("lstm", 8, 16, num_layers=2, bidirectional=True)
        >>> y, hy, cy, saved = rnn.forward(cp.ones((5, 3, 8), "float32"), lengths=[5, 2, 4])
        >>> rnn.split(rnn.backward(y, saved).dweights)["weight_hh_l1_reverse"].shape
        (64, 16)
    """

    def __init__(
        self,
        mode: Literal["relu", "tanh", "lstm", "gru"],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        dtype: Any = "float32",
        input_mode: Literal["linear", "skip"] = "linear",
        tensor_cores: Literal["auto", "always", "never"] = "auto",
        seed: int | None = None,
    ) -> None:
        architecture = self._architecture = architecture_of(
            mode, input_size, hidden_size, num_layers, bidirectional, input_mode, dtype
        )
        fast, self._tensor_cores = arguments.allows_tensor_cores(tensor_cores), tensor_cores
        random = np.random.default_rng(None if seed is None else checks.integer(seed, "seed", 0))
        library = load()
        self._device = Device("cuda")
        with CuPyContext(self._device.ordinal) as ctx:
            handle = library.handle(ctx)
            self._network = Network(handle, architecture, fast)
            self._size = self._network.weight_bytes // architecture.dtype.itemsize
            self.weights = self._device.full((self._size,), 0, architecture.dtype.numpy)
            address = as_array(self.weights, "weights").address
            self._slots = find_slots(handle, self._network, address)
        bound = architecture.hidden_size**-0.5
        self.load_state_dict(
            {key: random.uniform(-bound, bound, slot.shape) for key, slot in self._slots.items()}
        )

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"nbnorm.cudnn.RNN({options})"

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """cuDNN's descriptors cannot be copied, so a copy is built anew, on the current GPU."""
        return self._options(), self.state_dict()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        options, parameters = state
        RNN.__init__(self, **options)
        self.load_state_dict(parameters)

    def forward(
        self, x: Any, hx: Any = None, cx: Any = None, *, lengths: Any = None, training: bool = True
    ) -> tuple[Any, Any, Any, RNNSaved | None]:
        """Return y, hy, cy and saved. cy is None except for an LSTM, and saved in inference.

        Args:
            x: (time, batch, input_size). y is (time, batch, directions * hidden_size).
            hx, cx: the first states, (layers * directions, batch, hidden_size); zeros if absent.
            lengths: on the host, the steps of each sequence, in any order. Past them y is zero.
        """
        data = self._architecture.checked_input(x)
        steps, batch, _ = data.layout.shape
        states = self._architecture.checked_states(batch, hx=hx, cx=cx)
        lengths, training = (
            checked_lengths(lengths, steps, batch),
            checks.flag(training, "training"),
        )
        weights = self._flat(self.weights, "weights")
        arguments.on_one_gpu({"weights": weights, "x": data, **states})
        with context_of(data, (weights, data, *states.values())) as ctx:
            return passes.forward(
                ctx, self._network, weights, data, states["hx"], states["cx"], lengths, training
            )

    def backward(
        self,
        dy: Any,
        saved: RNNSaved | None,
        dhy: Any = None,
        dcy: Any = None,
        *,
        weights: bool = True,
    ) -> RNNGradients:
        """The gradients of the forward that made `saved`, which can be used again.

        Args:
            dhy, dcy: the gradients of the last states; zeros if absent.
            weights: whether to compute `dweights`.
        """
        if not isinstance(saved, RNNSaved):
            got = "None, as with training=False" if saved is None else type(saved).__name__
            raise TypeError(f"saved must come from a forward in training, got {got}")
        if saved.network is not self._network:
            raise ValueError("saved must come from this RNN's forward, got another RNN's")
        gradient = checks.like(dy, "dy", saved.y, "y")
        states = self._architecture.checked_states(saved.y.layout.shape[1], dhy=dhy, dcy=dcy)
        weights = checks.flag(weights, "weights")
        arguments.on_one_gpu({"dy": gradient, **states})
        kept = {name: getattr(saved, name) for name in ("weights", "x", "y", "hx", "cx")}
        for name, array in kept.items():
            if array is not None:
                array.locate(f"the forward's {name}")
        with context_of(saved.y, (gradient, *states.values(), *kept.values())) as ctx:
            return passes.backward(ctx, saved, gradient, states["dhy"], states["dcy"], weights)

    def split(self, flat: Any) -> dict[str, Any]:
        """Views of `weights`, of `dweights` or of the like, by PyTorch's keys."""
        self._flat(flat, "flat")
        return {key: slot.within(flat) for key, slot in self._slots.items()}

    def state_dict(self) -> dict[str, Any]:
        """NumPy copies of the parameters, by PyTorch's keys. Waits for the device."""
        return self.split(host_copy(self.weights))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take NumPy, CuPy or torch values, all of them or none. Waits for the device."""
        self._flat(self.weights, "weights")
        flat = flatten(state, self._slots, self._size, self._architecture.dtype.numpy)
        self._device.write(self.weights, flat)

    def _options(self) -> dict[str, Any]:
        mode, inputs, hidden, layers, directions, skips_input, dtype = self._architecture
        return {
            "mode": mode,
            "input_size": inputs,
            "hidden_size": hidden,
            "num_layers": layers,
            "bidirectional": directions == 2,
            "dtype": dtype.name,
            "input_mode": "skip" if skips_input else "linear",
            "tensor_cores": self._tensor_cores,
        }

    def _flat(self, value: Any, name: str) -> Array:
        array = arguments.typed(value, name, self._architecture.dtype, "the RNN")
        arguments.has_shape(array, name, (self._size,), "that of the RNN's flat weights")
        return array
