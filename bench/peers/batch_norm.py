"""Each batch norm that is timed, behind the same calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

import nbnorm
from nbnorm.backends import Choice
from nbnorm.cudnn.batch_norm import binding, graph
from nbnorm.cudnn.batch_norm.operations import NormComputation
from nbnorm.cudnn.graph.engines import ExecutionPlan
from nbnorm.kernels import checks
from nbnorm.kernels.tensor.context import context_of
from nbnorm.kernels.tensor.layout import ReductionView

from ..suites import Work
from . import engines

MOMENTUM, EPS = 0.1, 1e-5
FUSIONS = {"relu": binding.RELU, "add+relu": binding.ADD_RELU, "silu": binding.SILU}
aten = torch.ops.aten


class NoEngineError(RuntimeError):
    pass


class Layer(NamedTuple):
    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    groups: int | None = None  # of a group or instance norm, which has no running statistics

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[:4]


class Implementation(ABC):
    """Raises RuntimeError for work that it cannot do."""

    by_autograd = False  # its backward runs once, and on its forward's stream

    def __init__(self, layer: Layer, work: Work) -> None:
        self.layer, self.work = layer, work
        self.training, self.adds = work != "inference", work == "add+relu"
        self.rectifies = work.endswith("relu")
        self.activation = work.removeprefix("add+") if work in FUSIONS else None

    @staticmethod
    def computations(view: ReductionView, work: Work) -> list[NormComputation]:
        """What it needs cuDNN's graph API to compile: the forward and the backward, if any."""
        return []

    @classmethod
    def variants(cls, layer: Layer, work: Work, x: Any, most: int) -> list[Implementation]:
        """Its ways to do the work on tensors like x; `most` is for one that ranks many."""
        return [cls(layer, work)]

    @abstractmethod
    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        """y, and the state for the backward."""

    @abstractmethod
    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        """dx, dweight and dbias, and after a residual its gradient."""


class Ours(Implementation):
    backend: Choice = "auto"

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        return nbnorm.batch_norm(
            x,
            self.layer.weight,
            self.layer.bias,
            running_mean=self.layer.running_mean,
            running_var=self.layer.running_var,
            training=self.training,
            activation=self.activation,
            residual=residual if self.adds else None,
            backend=self.backend,
        )

    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        grads = nbnorm.batch_norm_backward(dy, state)
        return (grads.dx, grads.dweight, grads.dbias, grads.dresidual)[: 3 + self.adds]


class CudnnPersistent(Implementation):
    """cuDNN's own launches, without the one in which our back end saves the parameters."""

    mode = binding.PERSISTENT

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        y, mean, invstd = map(torch.empty_like, (x, self.layer.weight, self.layer.weight))
        affine, running = _addresses(*self.layer[:2]), _addresses(*self.layer[2:4])
        with context_of(checks.floats(x, "x")) as place:
            call, tensors = self._prepare(place, x), _addresses(x, y)
            if not self.training:
                call.infer(*tensors, affine, running, EPS)
                return y, None
            saved, added = _addresses(mean, invstd), residual.data_ptr() if self.adds else 0
            reserve = call.train(*tensors, affine, MOMENTUM, running, EPS, saved, added)
        return y, (mean, invstd, reserve, y if self.rectifies else None)

    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        mean, invstd, reserve, y = state
        likes = (x, self.layer.weight, self.layer.weight, x)[: 3 + self.adds]
        gradients = tuple(map(torch.empty_like, likes))
        with context_of(checks.floats(x, "x")) as place:
            self._prepare(place, x).backward(
                x.data_ptr(),
                dy.data_ptr(),
                gradients[0].data_ptr(),
                _addresses(*self.layer[:2]),
                _addresses(*gradients[1:3]),
                EPS,
                _addresses(mean, invstd),
                reserve,
                0 if y is None else y.data_ptr(),
                gradients[3].data_ptr() if self.adds else 0,
            )
        return gradients

    def _prepare(self, place: Any, x: Any) -> Any:
        view = checks.tensor(x, 1)[1]
        fuses = self.rectifies and self.mode == binding.PERSISTENT and view.inner == 1
        if self.activation and not fuses:
            raise RuntimeError("it does not fuse this")
        return binding.Normalization(place, view, self.mode, FUSIONS.get(self.work, binding.PLAIN))


class CudnnSpatial(CudnnPersistent):
    mode = binding.SPATIAL

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        if self.training and x.stride(1) == 1 and x.numel() > 2**23:
            raise RuntimeError("on large channels-last tensors it is tens of times slower")
        return super().forward(x, residual)


class CudnnGraph(CudnnPersistent):
    """One engine of the graph API for each direction."""

    def __init__(self, layer: Layer, work: Work, plans: dict[str, ExecutionPlan]) -> None:
        super().__init__(layer, work)
        self._plans = plans

    @staticmethod
    def computations(view: ReductionView, work: Work) -> list[NormComputation]:
        if work == "inference":  # it has no engine
            return []
        fused = FUSIONS.get(work, binding.PLAIN)
        return [
            graph.computation(view, "forward", fused, True),
            graph.computation(view, "backward", fused),
        ]

    @classmethod
    def variants(cls, layer: Layer, work: Work, x: Any, most: int) -> list[Implementation]:
        computations = cls.computations(checks.tensor(x, 1)[1], work)
        return [cls(layer, work, plans) for plans in paired_plans(x, computations, most)]

    def _prepare(self, place: Any, x: Any) -> Any:
        fused = FUSIONS.get(self.work, binding.PLAIN)
        return engines.OnPlans(place, checks.tensor(x, 1)[1], fused, self._plans)


class TorchNative(Implementation):
    """PyTorch's own kernels, with the add and the activation as launches of their own."""

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        y, *state = self._normalize(x)
        y = y.add_(residual) if self.adds else y
        if self.work == "silu":
            return aten.silu(y), (state, y)
        return (y.relu_(), (state, y)) if self.rectifies else (y, (state, None))

    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        statistics, kept = state  # SiLU's input, or ReLU's output
        if self.work == "silu":
            dz = aten.silu_backward(dy, kept)
        else:
            dz = aten.threshold_backward(dy, kept, 0) if self.rectifies else dy
        return (*self._differentiate(x, dz, *statistics), dz)[: 3 + self.adds]

    def _normalize(self, x: Any) -> Any:
        return aten.native_batch_norm(x, *self.layer.arrays, self.training, MOMENTUM, EPS)

    def _differentiate(self, x: Any, dz: Any, *statistics: Any) -> Any:
        weight, _, *running = self.layer.arrays
        wanted = [True] * 3
        return aten.native_batch_norm_backward(
            dz, x, weight, *running, *statistics, True, EPS, wanted
        )


class CudnnByTorch(TorchNative):
    def _normalize(self, x: Any) -> Any:
        return aten.cudnn_batch_norm(x, *self.layer.arrays, self.training, MOMENTUM, EPS)

    def _differentiate(self, x: Any, dz: Any, *statistics: Any) -> Any:
        (weight, _, *running), (mean, invstd, reserve) = self.layer.arrays, statistics
        return aten.cudnn_batch_norm_backward(x, dz, weight, *running, mean, invstd, EPS, reserve)


class Inductor(TorchNative):
    """The same operations under torch.compile, compiled for each shape."""

    def __init__(self, layer: Layer, work: Work) -> None:
        super().__init__(layer, work)
        torch.compiler.reset()
        self._forward = torch.compile(super().forward, dynamic=False)
        self._backward = torch.compile(super().backward, dynamic=False)

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        return self._forward(x, residual)

    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        return self._backward(x, dy, state)

    def _normalize(self, x: Any) -> Any:  # this form tells the compiler what it updates
        if not self.training:
            return aten._native_batch_norm_legit_no_training(x, *self.layer.arrays, MOMENTUM, EPS)
        return aten._native_batch_norm_legit(x, *self.layer.arrays, True, MOMENTUM, EPS)


def paired_plans(
    x: Any, computations: list[NormComputation], most: int
) -> list[dict[str, ExecutionPlan]]:
    """A plan for each direction, in the fewest pairs that have them all."""
    with context_of(checks.floats(x, "x")) as place:
        found = [engines.plans(place, computation, most) for computation in computations]
    if not found or not all(found):
        raise NoEngineError("it has no engine for this")
    forwards, backwards = found
    pairs = islice(zip(cycle(forwards), cycle(backwards)), max(len(forwards), len(backwards)))
    return [{"forward": one, "backward": other} for one, other in pairs]


def _addresses(first: Any, second: Any) -> tuple[int, int]:
    return first.data_ptr(), second.data_ptr()


IMPLEMENTATIONS: dict[str, type[Implementation]] = {
    "nbnorm": Ours,
    "cudnn persistent": CudnnPersistent,
    "cudnn spatial": CudnnSpatial,
    "cudnn graph": CudnnGraph,
    "cudnn by torch": CudnnByTorch,
    "torch native": TorchNative,
}
