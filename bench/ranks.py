"""Time what several GPUs ask of nbnorm, with one: this process is rank 0 of a fake group of two.

The fake group copies where NCCL would send, so no time on the network is counted.
"""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import distributed, nn

import nbnorm.torch
from nbnorm.torch.reporting.trials import WAYS, Task, Trial

from .networks import launch_microseconds, scaled_loss
from .output.tables import markdown
from .timing import random_tensor

DEVICE, BATCH, ROUNDS = "cuda", 32, 15
STALLED_SHAPE, HELD_MULTIPROCESSORS, HELD_NANOSECONDS = (128, 256, 56, 56), 24, 10**7
HOLD = """
extern "C" __global__ void hold(long long nanoseconds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}
"""

Trials = dict[str, tuple[Trial, Trial]]  # by the way's name: plain, and then synchronised


def join_a_fake_group() -> None:
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    distributed.init_process_group("fake", rank=0, world_size=2, store=store)
    gather = distributed.all_gather_into_tensor

    def flat_gather(everyone: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
        """torch's layer passes a row, which the fake group cannot split."""
        return gather(everyone.flatten(), own, *args, **kwargs)

    distributed.all_gather_into_tensor = flat_gather


def prepared_trials(model: nn.Module, x: Any) -> Trials:
    labels = torch.randint(1000, (len(x),), device=DEVICE)
    plain = Task(
        model=model,
        inputs=(x,),
        keywords={},
        loss=partial(scaled_loss, labels),
        optimizer=partial(torch.optim.SGD, lr=1e-5, momentum=0.9, fused=True),
        device=x.device,
        autocast=torch.float16,
        norms="batch",
    )
    synchronised = plain._replace(model=nn.SyncBatchNorm.convert_sync_batchnorm(deepcopy(model)))
    tasks = plain, synchronised._replace(norms="all")  # so that it is converted when compiled too
    trials = {}
    for name in "stock", "convert", "nbnorm", "nbnorm+graphs":
        trials[name] = Trial(tasks[0], WAYS[name]), Trial(tasks[1], WAYS[name])
        for trial in trials[name]:
            trial.compile()
            if not all(each.isfinite().all() for each in trial.first_step().gradients):
                raise RuntimeError(f"{WAYS[name].title} gave gradients that are not finite")
            trial.clock_milliseconds()  # it records any CUDA graphs
    return trials


def table_of_steps(trials: Trials) -> str:
    everyone = [trial for pair in trials.values() for trial in pair]
    rounds = [[trial.clock_milliseconds() for trial in everyone] for _ in range(ROUNDS)]
    clocks = dict(zip(everyone, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    lines = [["Plain, then synchronised", "Device, ms", "Clock, ms"]]
    for name, pair in trials.items():
        devices = (trial.device_milliseconds() or math.nan for trial in pair)
        lines.append([WAYS[name].title, _growth(*devices), _growth(*map(clocks.__getitem__, pair))])
    return markdown(lines)


def _growth(plain: float, synchronised: float) -> str:
    return f"{plain:.2f} to {synchronised:.2f}, {synchronised / plain:.2f} times"


def holder() -> Callable[[], None]:
    """Starts a kernel that, like NCCL's, has some multiprocessors to itself."""
    cupy = import_module("cupy")
    kernel, stream = cupy.RawKernel(HOLD, "hold"), cupy.cuda.Stream(non_blocking=True)
    shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    kernel.max_dynamic_shared_size_bytes = shared

    def start() -> None:
        arguments = (cupy.int64(HELD_NANOSECONDS),)
        kernel((HELD_MULTIPROCESSORS,), (1024,), arguments, shared_mem=shared, stream=stream)
        time.sleep(5e-4)  # until it runs

    return start


def backward_milliseconds(layer: nn.Module, layout: str, before: Callable[[], None]) -> float:
    x, dy = (random_tensor(STALLED_SHAPE, "float16", layout) for _ in range(2))
    times = []
    for _ in range(ROUNDS):
        y = layer(x.requires_grad_())
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        before()
        start.record()
        torch.autograd.grad(y, (x, *layer.parameters()), dy)
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def table_of_stalls() -> str:
    hold, layouts = holder(), ("NHWC", "NCHW")
    conditions = {"alone": lambda: None, "beside it": hold}
    lines = [["ms", *(f"{layout}, {name}" for layout in layouts for name in conditions)]]
    for title, kind, variables in (
        ("PyTorch", nn.BatchNorm2d, {}),
        ("nbnorm", nbnorm.torch.BatchNorm2d, {}),
        ("nbnorm, `NBNORM_MARGIN=0`", nbnorm.torch.BatchNorm2d, {"NBNORM_MARGIN": "0"}),
    ):
        timed = partial(backward_milliseconds, kind(STALLED_SHAPE[1]).to(DEVICE))
        with mock.patch.dict(os.environ, variables):
            times = [timed(layout, other) for layout in layouts for other in conditions.values()]
        lines.append([title, *(f"{time:.2f}" for time in times)])
    return markdown(lines)


def main(before_timing: Callable[[], object] = lambda: None) -> None:
    join_a_fake_group()
    torch.manual_seed(0)
    model = import_module("torchvision.models").resnet50()
    x = random_tensor((BATCH, 3, 224, 224), "float32", "NHWC", DEVICE)
    trials = prepared_trials(model.to(DEVICE, memory_format=torch.channels_last), x)
    before_timing()
    breaks = import_module("torch._dynamo.utils").counters["graph_break"].total()
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    print(f"A launch takes the host {launch_microseconds():.1f} us. Graph breaks: {breaks}.")
    print(table_of_stalls(), end="\n\n", flush=True)  # first, since a profiler slows the host
    print(table_of_steps(trials))


if __name__ == "__main__":
    main()
