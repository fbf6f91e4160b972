"""Time whole training steps of public networks: stock, fused, on Inductor and on our back end."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torchvision

import nbnorm.torch
from nbnorm.torch.compiler import backend

from .tables import markdown, markdown_row
from .timing import random_tensor

LOSS_STEPS, ROUNDS, STEPS_A_ROUND = 4, 5, 3
SIDE_BY_SIDE = 6  # compilations: each runs a step, and so needs the GPU's memory for one
HEADS = ["Network", "Model", "Device time", "By the clock", "Peak MiB", "Largest gap in loss"]


class Network(NamedTuple):
    library: str
    name: str
    batch: int
    side: int = 224
    layout: str = "NHWC"

    def __str__(self) -> str:
        return f"{self.name}, {self.layout}, batch {self.batch}"


NETWORKS = (
    Network("torchvision", "resnet50", 128),
    Network("torchvision", "resnet50", 128, layout="NCHW"),
    Network("torchvision", "mobilenet_v2", 256),
    Network("timm", "efficientnet_b0", 256),
    Network("timm", "cspdarknet53", 128, 256),
    Network("torchvision", "densenet121", 128),
)
MODELS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda model: model,
    "fused": lambda model: nbnorm.torch.convert(model, fuse=True),
    "Inductor": torch.compile,
    "nbnorm back end": lambda model: torch.compile(model, backend=backend),
}
PAIRS = {"eager": ("stock", "fused"), "compiled": ("Inductor", "nbnorm back end")}


class Trainer:
    """SGD under float16 autocast, on one batch. All of a network's start alike."""

    def __init__(self, network: Network, kind: str) -> None:
        torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 3
        torch.manual_seed(0)
        make = timm.create_model if network.library == "timm" else torchvision.models.get_model
        with torch.device("cuda"):
            model = make(network.name)
        if network.layout == "NHWC":
            model.to(memory_format=torch.channels_last)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):  # Inductor would draw other masks
                module.p = 0.0
        shape = network.batch, 3, network.side, network.side
        self._images = random_tensor(shape, "float32", network.layout)
        self._labels = torch.randint(1000, (network.batch,), device="cuda")
        self._optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9, fused=True)
        self._model = MODELS[kind](model)

    def step(self) -> Any:
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(self._model(self._images), self._labels)
        self._optimizer.zero_grad()
        (64 * loss).backward()  # a fixed scale, since GradScaler reads back from the device
        self._optimizer.step()
        return loss.detach()

    def peak_mebibytes(self) -> float:
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self.step()
        return (torch.cuda.max_memory_allocated() - resting) / 2**20

    def device_milliseconds(self) -> float:
        """The step as a CUDA graph, which does not wait for the host."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        graph.replay()
        return statistics.median(milliseconds(graph.replay) for _ in range(3))


def milliseconds(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / STEPS_A_ROUND


def measure(network: Network, kinds: tuple[str, str]) -> dict[str, dict[str, Any]]:
    torch.compiler.reset()
    trainers = {kind: Trainer(network, kind) for kind in kinds}
    results: dict[str, dict[str, Any]] = {
        kind: {
            "losses": [trainer.step().item() for _ in range(LOSS_STEPS)],
            "peak_mib": trainer.peak_mebibytes(),
        }
        for kind, trainer in trainers.items()
    }
    # By turns, so that a drift in the clocks hits both alike.
    rounds = [[milliseconds(each.step) for each in trainers.values()] for _ in range(ROUNDS)]
    for (kind, trainer), times in zip(trainers.items(), zip(*rounds, strict=True), strict=True):
        results[kind]["clock_ms"] = statistics.median(times)
        results[kind]["device_ms"] = trainer.device_milliseconds()
    return results


def lines_of(network: Network, results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """The baseline's, and then ours."""
    (their_kind, theirs), (our_kind, ours) = results.items()
    keys = "device_ms", "clock_ms"
    their_times = [f"{theirs[key]:.1f} ms" for key in keys]
    our_times = [f"{ours[key]:.1f} ms, {theirs[key] / ours[key]:.2f}x" for key in keys]
    gap = max(abs(a - b) for a, b in zip(theirs["losses"], ours["losses"], strict=True))
    return [
        [str(network), their_kind, *their_times, f"{theirs['peak_mib']:.0f}", ""],
        ["", our_kind, *our_times, f"{ours['peak_mib']:.0f}", f"{gap:.4f}"],
    ]


def compile_ahead(networks: list[Network]) -> None:
    """Fills Inductor's cache from several processes. Nothing is timed meanwhile."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(SIDE_BY_SIDE, spawn, max_tasks_per_child=1) as pool:
        jobs = [pool.submit(_one_step, n, kind) for n in networks for kind in PAIRS["compiled"]]
    for job in jobs:
        job.result()


def _one_step(network: Network, kind: str) -> None:
    Trainer(network, kind).step()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.networks", description=__doc__)
    names = list(dict.fromkeys(network.name for network in NETWORKS))
    parser.add_argument("--network", choices=names, action="append", help="may be repeated")
    parser.add_argument("--only", choices=PAIRS, help="compiling takes minutes")
    parser.add_argument("--batch", type=int, help="in place of each network's own")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="for JSON")
    options = parser.parse_args()
    networks = [
        network._replace(batch=options.batch or network.batch)
        for network in NETWORKS
        if network.name in (options.network or names)
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    if options.only != "eager":
        compile_ahead(networks)
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    print(markdown([HEADS]))
    results: dict[str, dict[str, Any]] = {}
    for network in networks:
        for pair in [options.only] if options.only else PAIRS:
            measured = measure(network, PAIRS[pair])
            results.setdefault(str(network), {}).update(measured)
            print(*map(markdown_row, lines_of(network, measured)), sep="\n", flush=True)
    (options.out / "networks.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
