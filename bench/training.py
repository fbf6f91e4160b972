"""Time a whole ResNet-50 training step with stock, converted and fused batch norm."""

from __future__ import annotations

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision

import nbnorm.torch

from .suites import DTYPES
from .tables import markdown, markdown_row
from .timing import random_tensor

LOSS_STEPS, ROUNDS, STEPS_A_ROUND = 20, 7, 5
# By default the backward has a thread of its own. On another core, that slows the host down.
AUTOGRAD_THREADS = {"One thread": False, "Default threads": True}
HEADS = ["Setting", "Model", *AUTOGRAD_THREADS, "Peak MiB", "Loss", "Largest gap in loss"]
BATCHES = 2  # few enough to be learnt by heart, so that the loss falls

MODELS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda model: model,
    "converted": nbnorm.torch.convert,
    "fused": lambda model: nbnorm.torch.convert(model, fuse=True),
}
COMPILED: dict[str, Callable[[Any], Any]] = {
    "stock, compiled": torch.compile,
    "converted, compiled": lambda model: torch.compile(nbnorm.torch.convert(model)),
}


class Setting(NamedTuple):
    dtype: str
    layout: str
    batch: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout}, batch {self.batch}"


MOST_TUNED = Setting("float16", "NHWC", 128)
SETTINGS = (
    Setting("float32", "NCHW", 128),
    Setting("float16", "NCHW", 128),
    Setting("bfloat16", "NHWC", 128),
    MOST_TUNED,
    Setting("float16", "NHWC", 16),
)


class Trainer:
    """SGD with momentum, under autocast and loss scaling where the dtype calls for them."""

    def __init__(self, model: Any, dtype: str, batches: list[tuple[Any, Any]]) -> None:
        self._model, self._dtype, self._batches = model, getattr(torch, dtype), batches
        self._optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, fused=True)
        self._scaler = torch.amp.GradScaler(init_scale=1024.0, enabled=dtype == "float16")
        self._steps = 0

    def step(self) -> Any:
        images, labels = self._batches[self._steps % len(self._batches)]
        self._steps += 1
        with torch.autocast("cuda", self._dtype, enabled=self._dtype != torch.float32):
            loss = torch.nn.functional.cross_entropy(self._model(images), labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.detach()

    def milliseconds(self) -> float:
        """From one step to the next, the GPU's waits for the host included."""
        torch.cuda.synchronize()
        self.step()  # the host gets ahead of the GPU, as it is in a long run
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(STEPS_A_ROUND):
            self.step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / STEPS_A_ROUND

    def peak_mebibytes(self) -> float:
        """What a step needs beyond the parameters, the optimizer's state and the batch."""
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self.step()
        return (torch.cuda.max_memory_allocated() - resting) / 2**20


def trainers_for(setting: Setting, models: dict[str, Callable[[Any], Any]]) -> dict[str, Trainer]:
    """They all start from the same weights and see the same batches."""
    torch.manual_seed(0)
    original = torchvision.models.resnet50().cuda()
    labels = torch.randint(1000, (BATCHES, setting.batch), device="cuda")
    for name, parameter in original.named_parameters():
        if name.endswith("bn3.weight"):  # at 1, rounding errors alone send the curves apart
            torch.nn.init.constant_(parameter, 0.1)
    if setting.layout == "NHWC":
        original.to(memory_format=torch.channels_last)
    shape = setting.batch, 3, 224, 224
    batches = [(random_tensor(shape, "float32", setting.layout), row) for row in labels]
    return {
        name: Trainer(prepare(copy.deepcopy(original)), setting.dtype, batches)
        for name, prepare in models.items()
    }


def measure(setting: Setting, models: dict[str, Callable[[Any], Any]]) -> dict[str, dict[str, Any]]:
    trainers = trainers_for(setting, models)
    results: dict[str, dict[str, Any]] = {
        name: {
            "losses": torch.stack([trainer.step() for _ in range(LOSS_STEPS)]).tolist(),
            "peak_mib": trainer.peak_mebibytes(),
            "ms": {threads: [] for threads in AUTOGRAD_THREADS},
        }
        for name, trainer in trainers.items()
    }
    for threads, several in AUTOGRAD_THREADS.items():
        with torch.autograd.set_multithreading_enabled(several):
            for _ in range(ROUNDS):  # by turns, so that a drift in the clocks hits all alike
                for name, trainer in trainers.items():
                    results[name]["ms"][threads].append(trainer.milliseconds())
    return results


def lines_of(setting: Setting, results: dict[str, dict[str, Any]]) -> list[list[str]]:
    stock, lines = results["stock"], []
    for name, result in results.items():
        losses, times = result["losses"], []
        for threads in AUTOGRAD_THREADS:
            ms, stock_ms = (statistics.median(each["ms"][threads]) for each in (result, stock))
            times.append(f"{ms:.1f} ms" + ("" if result is stock else f", {stock_ms / ms:.2f}x"))
        gap = max(abs(a - b) for a, b in zip(losses, stock["losses"], strict=True))
        lines.append(
            [
                str(setting) if result is stock else "",
                name,
                *times,
                f"{result['peak_mib']:.0f}",
                f"{losses[0]:.3f} to {losses[-1]:.3f}",
                "" if result is stock else f"{gap:.4f}",
            ]
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    parser.add_argument(
        "--compile", action="store_true", help=f"time torch.compile too, at {MOST_TUNED}; slow"
    )
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="for JSON")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 3
    options.out.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    print(markdown([HEADS]))
    results = {}
    for setting in (each for each in SETTINGS if each.dtype in (options.dtype or [each.dtype])):
        compiled = COMPILED if options.compile and setting == MOST_TUNED else {}
        results[str(setting)] = measure(setting, MODELS | compiled)
        for line in lines_of(setting, results[str(setting)]):
            print(markdown_row(line), flush=True)
    (options.out / "training.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
