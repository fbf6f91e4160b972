"""One way to run a model, on a copy of its own: its step, and the measures of that."""

import copy
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._private import Inductor, leaves_of, map_tensors
from ..compiler import backend
from ..conversion import convert, revert

STEPS_A_ROUND = 3


class Way(NamedTuple):
    title: str
    ours: bool = False
    compiled: bool = False
    cuda_graphs: bool = False

    def line(self, norms: str) -> str:
        """The code that runs a model this way."""
        converted = "nbnorm.torch.convert(model" + ', norms="all"' * (norms == "all")
        if not self.compiled:
            return f"model = {converted}, fuse=True)" if self.ours else ""
        arguments = [f"{converted})" if self.ours and norms == "all" else "model"]
        arguments += ['backend="nbnorm"'] * self.ours + [
            'mode="reduce-overhead"'
        ] * self.cuda_graphs
        return f"model = torch.compile({', '.join(arguments)})"


WAYS = {  # from the least to the most that they ask of a program
    "stock": Way("stock eager"),
    "convert": Way("convert(fuse=True)", ours=True),
    "inductor": Way("Inductor", compiled=True),
    "nbnorm": Way('backend="nbnorm"', ours=True, compiled=True),
    "inductor+graphs": Way("Inductor, CUDA graphs", compiled=True, cuda_graphs=True),
    "nbnorm+graphs": Way('backend="nbnorm", CUDA graphs', True, compiled=True, cuda_graphs=True),
}


class Task(NamedTuple):
    """What every way must do."""

    model: nn.Module
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    loss: Callable[[Any], Tensor] | None  # None in inference
    optimizer: Callable[[Iterable[Tensor]], Any] | None
    device: Any
    autocast: Any  # its dtype, if it is on
    norms: str  # for `convert`


class StepResults(NamedTuple):
    """On the host."""

    outputs: list[Tensor]
    gradients: list[Tensor]
    loss: float | None


class Step(NamedTuple):
    output: Any
    loss: Tensor | None


class _Compiled(Exception):
    """Ends a forward between its compilation and its first kernel."""


class Trial:
    def __init__(self, task: Task, way: Way) -> None:
        self._task, self._way, self._may_run = task, way, not way.compiled
        self._model = model = revert(_copy_of(task.model))
        if task.loss is None or not model.training:  # a model in training keeps its frozen layers
            model.train(task.loss is not None)
        if way.ours and (not way.compiled or task.norms == "all"):
            convert(model, norms=task.norms, fuse=not way.compiled)
        self._optimizer = task.optimizer(model.parameters()) if task.optimizer else None
        self._inputs, self._keywords = map_tensors(_own, (task.inputs, task.keywords))
        given = *model.parameters(), *floats_in((self._inputs, self._keywords))
        self._leaves = [each for each in given if each.requires_grad]
        self._forward = torch.compile(model, backend=self._backend) if way.compiled else model

    def compile(self) -> None:
        """Its first graph, with no step."""
        if self._way.compiled:
            with suppress(_Compiled):
                self.step()
        self._may_run = True

    def step(self) -> Step:
        task = self._task
        self._forget_gradients()
        # With a cache, an autocast round the caller's code would keep the weights' casts for good.
        autocast = torch.autocast(task.device.type, task.autocast, bool(task.autocast), False)
        with torch.set_grad_enabled(task.loss is not None), autocast:
            output = self._forward(*self._inputs, **self._keywords)
            loss = task.loss(output) if task.loss else None
        if loss is not None:
            loss.backward()
            if self._optimizer:
                self._optimizer.step()
        return Step(output, loss)

    def first_step(self) -> StepResults:
        output, loss = self.step()
        parameters = list(self._model.parameters()) if self._task.loss else []
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        value = None if loss is None else loss.item()
        return StepResults(_on_host(floats_in(output)), _on_host(gradients), value)

    def peak_bytes(self) -> int | None:
        """Beyond what rests between steps. These steps also record any CUDA graphs."""
        self._forget_gradients()
        if self._task.device.type != "cuda":
            return None
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self._round()
        return torch.cuda.max_memory_allocated() - resting

    def clock_milliseconds(self) -> float:
        """Of a step among others. The host gets ahead during the first, which is not timed."""
        self.step()
        if self._task.device.type != "cuda":
            began = time.perf_counter()
            self._round()
            return (time.perf_counter() - began) * 1e3 / STEPS_A_ROUND
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._round()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / STEPS_A_ROUND

    def device_milliseconds(self) -> float | None:
        """For how much of a step the GPU runs anything. Kernels may overlap, so it is no sum."""
        if self._task.device.type != "cuda":
            return None
        torch.cuda.synchronize()
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with warnings.catch_warnings(action="ignore"):
            with torch.profiler.profile(activities=activities) as profiler:
                self._round()
                torch.cuda.synchronize()
            events = [each for each in profiler.events() if each.device_type.name == "CUDA"]
        busy = reached = 0.0
        for start, end in sorted((each.time_range.start, each.time_range.end) for each in events):
            busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
        return busy / 1e3 / STEPS_A_ROUND if events else None

    def release(self) -> None:
        """Dynamo keeps its back end, and so this object, until it is reset."""
        del self._model, self._forward, self._optimizer, self._inputs, self._keywords, self._leaves

    def _forget_gradients(self) -> None:
        """The inputs' too: the next replay of a CUDA graph overwrites them."""
        for leaf in self._leaves:
            leaf.grad = None

    def _round(self) -> None:
        for _ in range(STEPS_A_ROUND):
            self.step()

    def _backend(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        from ..compiler.rewrite import REWRITTEN  # it imports SymPy

        mode = "reduce-overhead" if self._way.cuda_graphs else None
        if self._way.ours:
            compiled = backend(graph, inputs, mode)
        else:
            vars(graph)[REWRITTEN] = True  # so that `patch_inductor` leaves it alone
            compiled = Inductor(mode, None, None)(graph, inputs)

        def run(*arguments: Any) -> Any:
            if not self._may_run:
                raise _Compiled
            return compiled(*arguments)

        return run


def floats_in(value: Any) -> list[Tensor]:
    found = []
    for leaf in leaves_of(value):
        if is_dataclass(leaf):
            found += floats_in([getattr(leaf, field.name, None) for field in fields(leaf)])
        elif isinstance(leaf, Tensor) and leaf.is_floating_point():
            found.append(leaf)
    return found


def default_loss(output: Any) -> Tensor:
    """The model's own, as transformers' return it. Otherwise the outputs' mean squares."""
    if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
        return output["loss"]
    terms = [t.square().mean(dtype=torch.float32) for t in floats_in(output) if t.requires_grad]
    if not terms:
        raise ValueError(
            "the model's output has no tensor with a gradient; pass loss= or inference="
        )
    return sum(terms[1:], terms[0])


def _copy_of(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses a process group, and a computed tensor such as `weight_norm`'s weight."""
    values = [value for module in model.modules() for value in vars(module).values()]
    given = {id(t): _own(t) for t in values if isinstance(t, Tensor) and not t.is_leaf}
    groups = (getattr(module, "process_group", None) for module in model.modules())
    return copy.deepcopy(model, given | {id(group): group for group in groups})


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def _own(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)
