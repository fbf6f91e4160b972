"""`compare`: times a step of a model each way, and says which to use."""

import gc
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import classes
from .._private import leaves_of, more_recompilations, uncompiled
from ..compiler import free_cuda_graphs
from .alone import alone, bare
from .dry_run import keeping_random_state, restoring
from .table import Comparison, Row
from .trials import STEPS_A_ROUND, WAYS, StepResults, Task, Trial, default_loss

FEWEST_ROUNDS, MOST_ROUNDS, MILLISECONDS_A_WAY = 3, 15, 2000


def compare(
    model: nn.Module,
    /,
    *inputs: Any,
    loss: Callable[[Any], Tensor] = default_loss,
    optimizer: Callable[[Iterable[Tensor]], Any] | None = None,
    inference: bool = False,
    ways: Sequence[str] | None = None,
    before_timing: Callable[[], object] = lambda: None,
    **keywords: Any,
) -> Comparison:
    """Time a training step of `model(*inputs, **keywords)` each way. Print the result.

    Each way runs a copy of the model, under the caller's autocast. Compiling takes minutes.

    Args:
        loss: of the model's output. By default its "loss" entry, or else its mean square.
        optimizer: makes one from the parameters. By default a step ends with the backward.
        inference: time the forward alone, in evaluation mode and with no gradients.
        ways: some of "stock", "convert", "inductor", "nbnorm", "inductor+graphs" and
            "nbnorm+graphs". By default all, but on the CPU not the last two.
        before_timing: called after the compiling, so that several processes can take turns.

    Example:
        >>> model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
        >>> list(compare(model, torch.randn(4, 8, 5, 5), ways=["stock", "convert"]).rows)
        ['stock', 'convert']
    """
    classes.check_model(model)
    _check_copyable(model := bare(model))
    device = _device_of([*model.parameters(), *model.buffers(), *leaves_of((inputs, keywords))])
    task = Task(
        model=model,
        inputs=inputs,
        keywords=keywords,
        loss=None if inference else loss,
        optimizer=None if inference else optimizer,
        device=device,
        autocast=_autocast_dtype(device.type),
        norms="all" if any(map(_gains_from_converting, model.modules())) else "batch",
    )
    run = _Run(task, _chosen(ways, device.type))
    with (
        alone(model) as joined,
        restoring(model),  # the loss or a hook may refer to it
        _without_gradients(model),
        keeping_random_state([device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),  # for the backward
        torch.inference_mode(False),
        torch.cuda.device(device if device.type == "cuda" else -1),
        more_recompilations(len(run.rows)),
    ):
        try:
            run.compile()
            before_timing()
            run.measure()
        finally:
            torch.compiler.reset()  # the copies' graphs would count against the user's own limit
    converted = any(map(classes.is_ours, model.modules()))
    return Comparison(run.rows, task.norms, run.is_random, bool(joined), converted)


class _Run:
    def __init__(self, task: Task, names: list[str]) -> None:
        self.rows, self.is_random = {name: Row() for name in names}, False
        self._task, self._trials = task, dict[str, Trial]()
        self._stock: StepResults | None = None

    def compile(self) -> None:
        for number, name in enumerate(self.rows, start=1):
            if WAYS[name].compiled:
                _say(f"compiling {WAYS[name].title} (way {number} of {len(self.rows)})")
            with self._attempting(name):
                self._trials[name] = Trial(self._task, WAYS[name])
                self._trials[name].compile()

    def measure(self) -> None:
        """CUDA graphs hold a step's memory for good, so each such way has the GPU to itself."""
        with self._attempting("stock"):
            self._stock = self._first_step(Trial(self._task, WAYS["stock"]))
            after = torch.rand(1, device=self._task.device)
            self._seed()
            self.is_random = not torch.equal(after, torch.rand(1, device=self._task.device))
        self._measure([name for name in self._trials if not WAYS[name].cuda_graphs])
        for name in list(self._trials):
            self._measure([name])
            free_cuda_graphs()

    def _measure(self, names: list[str]) -> None:
        times: dict[str, list[float]] = {name: [] for name in names}

        def for_each(action: Callable[[str, Trial], object]) -> None:
            for name in filter(self._trials.__contains__, names):
                with self._attempting(name):
                    action(name, self._trials[name])

        for_each(self._warm_up)
        for done in range(1, MOST_ROUNDS + 1):  # by turns, so that a drift hits all alike
            for_each(lambda name, trial: times[name].append(trial.clock_milliseconds()))
            spent = STEPS_A_ROUND * sum(map(sum, times.values()))
            if done >= FEWEST_ROUNDS and spent > MILLISECONDS_A_WAY * len(names):
                break
        for_each(partial(self._finish, times))  # last, since a profiler slows later launches
        _free_memory()

    def _warm_up(self, name: str, trial: Trial) -> None:
        _say(f"timing {WAYS[name].title}")
        row, results = self.rows[name], self._first_step(trial)
        if self._stock:
            row.output_difference = _difference(results.outputs, self._stock.outputs)
            row.gradient_difference = _difference(results.gradients, self._stock.gradients)
        row.loss, row.peak_bytes = results.loss, trial.peak_bytes()

    def _finish(self, times: dict[str, list[float]], name: str, trial: Trial) -> None:
        low, median, high = statistics.quantiles(times[name], method="inclusive")
        self.rows[name].clock_ms, self.rows[name].spread = median, (high - low) / median
        with suppress(RuntimeError):  # the clock stands even where a GPU may not be profiled
            self.rows[name].device_ms = trial.device_milliseconds()
        self._trials.pop(name).release()

    def _first_step(self, trial: Trial) -> StepResults:
        self._seed()
        return trial.first_step()

    def _seed(self) -> None:
        """`torch.manual_seed` would also seed the GPUs whose states have not been kept."""
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if self._task.device.type == "cuda":
            torch.cuda.manual_seed(0)

    @contextmanager
    def _attempting(self, name: str) -> Iterator[None]:
        """A way that fails becomes a row with the reason, and the others go on."""
        try:
            yield
            return
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # the compiler wraps them
            failure = f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0]
        if name in self.rows:
            self.rows[name] = Row(failure=failure)
            if trial := self._trials.pop(name, None):
                trial.release()
        _free_memory()


def _gains_from_converting(layer: nn.Module) -> bool:
    """Before it is compiled."""
    return classes.norm_of(layer) in ("group", "instance") or isinstance(layer, nn.SyncBatchNorm)


def _check_copyable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        forward = vars(uncompiled(module)).get("forward")
        if isinstance(forward, FunctionType) and forward.__closure__:
            raise ValueError(
                f"the forward of {name or 'the model'} is wrapped in a function, which in a copy "
                "would still run the original; call compare before you wrap it"
            )


@contextmanager
def _without_gradients(model: nn.Module) -> Iterator[None]:
    """They come back afterwards, and none has been added to."""
    with ExitStack() as undo:
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


def _chosen(ways: Sequence[str] | None, device_type: str) -> list[str]:
    possible = [name for name, way in WAYS.items() if device_type == "cuda" or not way.cuda_graphs]
    if ways is not None and (isinstance(ways, str) or not ways or not {*ways} <= {*possible}):
        raise ValueError(f"ways must be a list of some of {possible}, got {ways!r}")
    return [name for name in possible if name in (ways or possible)]


def _device_of(values: list[Any]) -> Any:
    others = {value.device for value in values if isinstance(value, Tensor) and not value.is_cpu}
    if len(others) > 1 or any(each.type != "cuda" for each in others):
        got = ", ".join(sorted(map(str, others)))
        raise ValueError(f"the model and its inputs must be on the CPU or on one GPU, got {got}")
    return others.pop() if others else torch.device("cpu")


def _autocast_dtype(device_type: str) -> Any:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _difference(got: list[Tensor], stock: list[Tensor]) -> float | None:
    """The norm of the difference over all the tensors, relative to the norm of stock's."""
    if not stock or [t.shape for t in got] != [t.shape for t in stock]:
        return None
    pairs = [(a.double(), b.double()) for a, b in zip(got, stock, strict=True)]
    error = math.hypot(*((a - b).norm().item() for a, b in pairs))
    return error / (math.hypot(*(b.norm().item() for _, b in pairs)) or 1)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _say(news: str) -> None:
    print(f"nbnorm.torch.compare: {news}", file=sys.stderr, flush=True)
