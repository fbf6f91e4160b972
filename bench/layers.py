"""Checks and then times every implementation on one shape."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbnorm.testing.oracle.tolerances import TOLERANCE

from .peers.batch_norm import Implementation, Layer, Ours, TorchNative
from .peers.group_norm import TorchGroups
from .suites import Site, Work
from .timing import device_microseconds, rotating_inputs

RESULTS = "y", "dx", "dweight", "dbias", "dresidual"
NEAR_THE_KINK = 0.05  # dy is 0 there in the check, since rounding may take either side


class WrongResultError(Exception):
    pass


class Workload:
    """A forward's residual is the same tensor as the backward's dy."""

    def __init__(self, site: Site, dtype: str, layout: str, work: Work) -> None:
        self.inputs, self.work = rotating_inputs(site.shape, dtype, layout), work
        (x, residual), (_, dy) = self.inputs[:2]
        self.layer = random_layer(x, site.groups)
        layer = Layer(*(values.double() for values in self.layer.arrays))
        layer = layer._replace(groups=site.groups)
        if work.endswith("relu"):
            z, _ = TorchNative(layer, "plain").forward(x.double(), None)
            z = z + residual if work == "add+relu" else z
            dy = dy.clone().masked_fill_(z.abs() < NEAR_THE_KINK, 0)
        self._checked = x, residual, dy
        exact = (TorchGroups if site.groups else TorchNative)(layer, work)
        self._exact = run_once(exact, *(t.double() for t in self._checked))
        self._tolerance = TOLERANCE[dtype]

    def bound(self) -> tuple[float, ...]:
        """A copy moves the bytes that a plain forward must, and an add those of a backward."""
        copy = device_microseconds(lambda x, dy: x * 2, self.inputs)
        if self.work == "inference":
            return (copy,)
        return copy, device_microseconds(torch.add, self.inputs)

    def check(self, implementation: Implementation) -> None:
        results, t = run_once(implementation, *self._checked), self._tolerance
        # PyTorch rounds inside its 16-bit sums, and must not escape the comparison by that.
        u = 5 * (TOLERANCE["float32"] if isinstance(implementation, Ours) else t)
        for name, got, exact, share in zip(
            RESULTS, results, self._exact, (t, t, u, u, t), strict=False
        ):
            error = (got - exact).abs().max().item()
            if not error <= share * exact.abs().max().item():
                raise WrongResultError(f"{name} is off by {error:.2g}")

    def time(self, implementation: Implementation) -> tuple[float, ...]:
        forward = device_microseconds(implementation.forward, self.inputs)
        if self.work == "inference":
            return (forward,)
        if implementation.by_autograd:
            both = device_microseconds(
                lambda x, dy: run_once(implementation, x, dy, dy), self.inputs
            )
            return forward, both - forward
        with_state = [(x, dy, implementation.forward(x, dy)[1]) for x, dy in self.inputs]
        return forward, device_microseconds(implementation.backward, with_state)

    def measure(
        self, implementations: dict[str, type[Implementation]], engines: int
    ) -> dict[str, Any]:
        """Microseconds forward and backward by implementation, and why any peer has none.

        Variants after an implementation's first have their rank after its name.
        """
        times, untimed = {"bound": self.bound()}, {}

        @contextmanager
        def excused(name: str) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                if name == "nbnorm":
                    raise
                untimed[name] = (str(error).strip() or repr(error)).splitlines()[0]

        for name, kind in implementations.items():
            variants = []
            with excused(name):
                variants = kind.variants(self.layer, self.work, self.inputs[0][0], engines)
            for rank, variant in enumerate(variants):
                label = f"{name} {rank}" if rank else name
                with excused(label):
                    self.check(variant)
                    times[label] = self.time(variant)
        # Fresh memory is slow at first, and a high bound would flatter everyone.
        times["bound"] = tuple(map(min, times["bound"], self.bound()))
        return {"times": times, "untimed": untimed}


def random_layer(x: Any, groups: int | None) -> Layer:
    layer = Layer(*(torch.rand(x.shape[1], device=x.device) + 0.5 for _ in range(4)))
    if groups is None:
        return layer
    # PyTorch's group norm needs them in x's dtype, so they are values that it holds exactly.
    weight, bias = (values.to(x.dtype).float() for values in layer[:2])
    return layer._replace(weight=weight, bias=bias, groups=groups)


def run_once(implementation: Implementation, x: Any, residual: Any, dy: Any) -> tuple[Any, ...]:
    y, state = implementation.forward(x, residual)
    return (y, *implementation.backward(x, dy, state)) if implementation.training else (y,)
