"""Checks and then times every contestant on one shape."""

from __future__ import annotations

from typing import Any

import torch

from nbnorm.testing.tolerances import TOLERANCE

from .contestants import CONTESTANTS, NATIVE, Contestant, Layer
from .timing import device_microseconds, rotating_inputs


class WrongResultError(Exception):
    pass


class Workload:
    def __init__(self, shape: tuple[int, ...], dtype: str, layout: str) -> None:
        self.inputs = rotating_inputs(shape, dtype, layout)
        self.layer = Layer(*(torch.rand(shape[1], device="cuda") + 0.5 for _ in range(4)))
        x, dy = (tensor.double() for tensor in self.inputs[0])
        self._exact = _results(NATIVE, x, dy, Layer(*(values.double() for values in self.layer)))
        self._tolerances = [TOLERANCE[dtype]] * 2 + [5 * TOLERANCE["float32"]] * 2

    def floor(self) -> tuple[float, float]:
        """A copy moves the bytes that a forward must, and an add those of a backward."""
        copy = device_microseconds(lambda x, dy: x * 2, self.inputs)
        return copy, device_microseconds(torch.add, self.inputs)

    def check(self, contestant: Contestant) -> None:
        results = _results(contestant, *self.inputs[0], self.layer)
        names = "y", "dx", "dweight", "dbias"
        for name, got, exact, t in zip(names, results, self._exact, self._tolerances, strict=True):
            error = (got - exact).abs().max().item()
            if not error <= t * exact.abs().max().item():
                raise WrongResultError(f"{name} is off by {error:.2g}")

    def time(self, contestant: Contestant) -> tuple[float, float]:
        forward, backward, layer = contestant.forward, contestant.backward, self.layer
        with_state = [(x, dy, layer, forward(x, layer)[1]) for x, dy in self.inputs]
        return (
            device_microseconds(lambda x, dy: forward(x, layer), self.inputs),
            device_microseconds(backward, with_state),
        )


def measure(shape: tuple[int, ...], dtype: str, layout: str) -> dict[str, Any]:
    """Microseconds forward and backward by contestant, and why any peer has none."""
    workload = Workload(shape, dtype, layout)
    times, untimed = {"floor": workload.floor()}, {}
    for name, contestant in CONTESTANTS.items():
        try:
            workload.check(contestant)
            times[name] = workload.time(contestant)
        except (RuntimeError, WrongResultError) as error:
            if name == "nbnorm":
                raise
            untimed[name] = str(error).splitlines()[0]
    return {"times": times, "untimed": untimed}


def _results(contestant: Contestant, x: Any, dy: Any, layer: Layer) -> tuple[Any, ...]:
    y, state = contestant.forward(x, layer)
    return y, *contestant.backward(x, dy, layer, state)
