"""Each group and instance norm that is timed, behind batch norm's calls."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

import nbnorm
from nbnorm.cudnn.batch_norm import binding, graph
from nbnorm.cudnn.batch_norm.instances import Batches, batches_of
from nbnorm.cudnn.batch_norm.operations import INSTANCE_NORM, NormComputation
from nbnorm.cudnn.descriptors import NCHW, NHWC
from nbnorm.cudnn.graph.engines import ExecutionPlan
from nbnorm.kernels import checks
from nbnorm.kernels.tensor.context import context_of
from nbnorm.kernels.tensor.layout import ReductionView

from ..suites import Work
from . import engines
from .batch_norm import (
    EPS,
    FUSIONS,
    IMPLEMENTATIONS,
    Implementation,
    Layer,
    Ours,
    TorchNative,
    paired_plans,
)


class OurGroups(Ours):
    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        assert self.layer.groups
        return nbnorm.group_norm(x, self.layer.groups, *self.layer[:2], activation=self.activation)


class OurInstances(Ours):
    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        return nbnorm.instance_norm(x, *self.layer[:2], activation=self.activation)


class TorchGroups(Implementation):
    """PyTorch's function as a model calls it, with the copies that it makes."""

    by_autograd = True

    @classmethod
    def variants(cls, layer: Layer, work: Work, x: Any, most: int) -> list[Implementation]:
        weight, bias = (values.to(cls.parameter_dtype(x)) for values in layer[:2])
        return [cls(layer._replace(weight=weight, bias=bias), work)]

    @staticmethod
    def parameter_dtype(x: Any) -> Any:
        return x.dtype

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        # New leaves, since an old one would tie the backward to the stream of its first use.
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *self.layer[:2])]
        y = self.run(*leaves)
        return y.detach(), (y, leaves)

    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        return torch.autograd.grad(*state, dy)

    def run(self, x: Any, weight: Any, bias: Any) -> Any:
        z = self.normalize(x, weight, bias)
        return getattr(functional, self.activation)(z) if self.activation else z

    def normalize(self, x: Any, weight: Any, bias: Any) -> Any:
        return functional.group_norm(x, self.layer.groups, weight, bias, EPS)


class TorchInstances(TorchGroups):
    @staticmethod
    def parameter_dtype(x: Any) -> Any:
        return torch.float32  # as under autocast

    def normalize(self, x: Any, weight: Any, bias: Any) -> Any:
        return functional.instance_norm(x, weight=weight, bias=bias, eps=EPS)


class CudnnInstances(TorchNative):
    """The batch norms that our cudnn back end calls, with the activation as launches of its own.

    Where that back end copies channels-last data, the results here are left channels-first.
    """

    mode = binding.PERSISTENT

    def _normalize(self, x: Any) -> Any:
        batches = self._batches(_view(x))
        x = x.contiguous() if batches.planar else x
        y, saved = torch.empty_like(x), self._rows(x, len(x))
        affine = self._affine(x, batches)
        with context_of(checks.floats(x, "x")) as place:
            call = self._prepare(place, batches.view)
            for start, column in batches.offsets():
                tensors, statistics = _addresses((x, y), start), _addresses(saved, column)
                reserve = call.train(*tensors, _addresses(affine), 0.0, (0, 0), EPS, statistics)
        return y, batches, x, affine, saved, reserve

    def _differentiate(self, x: Any, dz: Any, *statistics: Any) -> Any:
        batches, x, affine, saved, reserve = statistics
        dz = dz.contiguous() if x.is_contiguous() else dz
        dx, terms = torch.empty_like(x), self._rows(x, self._terms(x))
        with context_of(checks.floats(x, "x")) as place:
            call = self._prepare(place, batches.view)
            for start, column in batches.offsets():
                call.backward(
                    *_addresses((x, dz, dx), start),
                    *(_addresses(affine), _addresses(terms, column)),
                    *(EPS, _addresses(saved, column), reserve),
                )
        return dx, *(terms.sum(1) if terms.shape[1] > 1 else terms[:, 0])

    def _batches(self, view: ReductionView) -> Batches:
        return batches_of(view)

    def _terms(self, x: Any) -> int:
        """The parts that cuDNN leaves of dweight and dbias."""
        return len(x)

    def _affine(self, x: Any, batches: Batches) -> Any:
        if batches.view.channels == x.shape[1]:
            return self.layer[:2]
        return [values.repeat(len(x)) for values in self.layer[:2]]

    def _rows(self, x: Any, samples: int) -> Any:
        return torch.empty((2, samples, x.shape[1]), device=x.device)

    def _prepare(self, place: Any, view: ReductionView) -> Any:
        return binding.Normalization(place, view, self.mode)


class CudnnSpatialInstances(CudnnInstances):
    mode = binding.SPATIAL

    def _prepare(self, place: Any, view: ReductionView) -> Any:
        if view.inner == 1:
            raise RuntimeError("on channels-last tensors it is tens of times slower")
        return super()._prepare(place, view)


class CudnnGraphInstances(CudnnInstances):
    """The graph API's own instance norm, with one engine for each direction."""

    def __init__(self, layer: Layer, work: Work, plans: dict[str, ExecutionPlan]) -> None:
        super().__init__(layer, work)
        self._plans = plans

    @staticmethod
    def computations(view: ReductionView, work: Work) -> list[NormComputation]:
        shape = view.samples, view.channels, *binding.two_factors(view.count)
        order, dtype = NCHW if view.inner > 1 else NHWC, view.working.dtype
        forward = NormComputation("forward", shape, order, dtype, binding.PLAIN, norm=INSTANCE_NORM)
        return [forward, forward._replace(direction="backward")]

    @classmethod
    def variants(cls, layer: Layer, work: Work, x: Any, most: int) -> list[Implementation]:
        computations = cls.computations(_view(x), work)
        return [cls(layer, work, plans) for plans in paired_plans(x, computations, most)]

    def _batches(self, view: ReductionView) -> Batches:
        return Batches(view)

    def _terms(self, x: Any) -> int:
        return 1

    def _prepare(self, place: Any, view: ReductionView) -> Any:
        return engines.OnPlans(place, view, binding.PLAIN, self._plans)


class CudnnGraphSamples(CudnnGraphInstances):
    """The graph API's batch norm on each channels-last sample, which fuses the activation."""

    @staticmethod
    def computations(view: ReductionView, work: Work) -> list[NormComputation]:
        sample, fused = batches_of(view).view, FUSIONS.get(work, binding.PLAIN)
        if sample.inner > 1:
            return []
        return [
            graph.computation(sample, "forward", fused),
            graph.computation(sample, "backward", fused),
        ]

    def forward(self, x: Any, residual: Any) -> tuple[Any, Any]:
        y, *state = self._normalize(x)
        return y, state

    def backward(self, x: Any, dy: Any, state: Any) -> tuple[Any, ...]:
        return self._differentiate(x, dy, *state)

    def _batches(self, view: ReductionView) -> Batches:
        return batches_of(view)

    def _terms(self, x: Any) -> int:
        return len(x)

    def _prepare(self, place: Any, view: ReductionView) -> Any:
        return engines.OnPlans(place, view, FUSIONS.get(self.work, binding.PLAIN), self._plans)


def _view(x: Any) -> ReductionView:
    return checks.grouped(x, 1, "instance", None)[1]


def _addresses(tensors: Any, offset: int = 0) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() + offset for tensor in tensors)


BY_NORM: dict[str, dict[str, type[Implementation]]] = {
    "batch": IMPLEMENTATIONS,
    "group": {"nbnorm": OurGroups, "torch eager": TorchGroups},
    "instance": {
        "nbnorm": OurInstances,
        "torch eager": TorchInstances,
        "cudnn persistent": CudnnInstances,
        "cudnn spatial": CudnnSpatialInstances,
        "cudnn graph": CudnnGraphInstances,
        "cudnn graph by sample": CudnnGraphSamples,
    },
}
