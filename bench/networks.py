"""Time whole training steps of public networks: stock, fused, on Inductor and on our back end.

Each model has a process of its own. They compile side by side, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

import nbnorm.torch

from .tables import markdown, markdown_row

DEVICE = "cuda"
LOSS_STEPS, ROUNDS, STEPS_A_ROUND = 4, 15, 3
BYTES_A_STEP = 24 * 2**30  # enough for any of these networks
HEADS = ["Network", "Model", "Device time", "By the clock", "Peak MiB", "Largest gap in loss"]


class Network(NamedTuple):
    library: str
    name: str
    batch: int
    sample: tuple[int, ...] = (3, 224, 224)
    layout: str = "NHWC"
    norms: str = "batch"  # for `convert`

    def __str__(self) -> str:
        return f"{self.name}, {self.layout}, batch {self.batch}"


class Model(NamedTuple):
    name: str
    converted: bool = False
    compiler: str | None = None
    layout: str | None = None  # in place of the network's

    @property
    def is_baseline(self) -> bool:
        return not self.converted and self.compiler != "nbnorm"


Comparison = tuple[Network, list[Model]]

NETWORKS = (
    Network("torchvision", "resnet50", 128),
    Network("torchvision", "resnet50", 128, layout="NCHW"),
    Network("torchvision", "mobilenet_v2", 256),
    Network("timm", "efficientnet_b0", 256),
    Network("timm", "cspdarknet53", 128, (3, 256, 256)),
    Network("torchvision", "densenet121", 128),
    Network("timm", "resnet50_gn", 128, norms="all"),
    Network("diffusers", "vae_decoder", 8, (4, 32, 32), norms="all"),
    Network("monai", "dynunet", 2, (1, 128, 128, 128), norms="all"),
)


def models_of(network: Network, mode: str) -> list[Model]:
    """torch's group and instance norm prefer NCHW, and our back end takes more once converted."""
    if mode == "eager":
        models = [Model("stock"), Model("fused", converted=True)]
        return (
            models if network.norms == "batch" else [Model("stock, NCHW", layout="NCHW"), *models]
        )
    models = [Model("Inductor", compiler="inductor"), Model("nbnorm back end", compiler="nbnorm")]
    converted = Model("nbnorm back end, converted", converted=True, compiler="nbnorm")
    return models if network.norms == "batch" else [*models, converted]


def build(network: Network) -> Any:
    modules: dict[str, Any] = sys.modules
    modules["kernels"] = None  # diffusers would take the checkout's folder for Hugging Face's
    if network.library == "diffusers":
        decoder = import_module("diffusers.models.autoencoders.vae").Decoder
        return decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), 2)
    if network.library == "monai":
        unet = import_module("monai.networks.nets").DynUNet
        return unet(3, 1, 4, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320])
    if network.library == "timm":
        return import_module("timm").create_model(network.name)
    return import_module("torchvision.models").get_model(network.name)


class _NotYet(Exception):
    """Ends a forward between its compilation and its first kernel."""


class Trainer:
    """SGD under float16 autocast, on one batch. All of a network's start alike.

    cuDNN chooses convolutions by its heuristics: timed beside other processes, they would vary.
    """

    def __init__(self, network: Network, model: Model) -> None:
        torch.manual_seed(0)
        layout = torch.contiguous_format
        if (model.layout or network.layout) == "NHWC":
            layout = torch.channels_last if len(network.sample) == 3 else torch.channels_last_3d
        module = build(network).to(DEVICE, memory_format=layout)
        for layer in module.modules():
            if isinstance(layer, torch.nn.Dropout):  # Inductor would draw other masks
                layer.p = 0.0
        self._x = torch.randn(network.batch, *network.sample, device=DEVICE)
        self._x = self._x.to(memory_format=layout)
        self._labels = torch.randint(1000, (network.batch,), device=DEVICE)
        self._optimizer = torch.optim.SGD(module.parameters(), 1e-5, momentum=0.9, fused=True)
        if model.converted:
            nbnorm.torch.convert(module, norms=network.norms, fuse=True)
        self._compiler, self._graphs, self._may_run = model.compiler, 0, False
        self._forward = torch.compile(module, backend=self._backend) if model.compiler else module

    def compile(self) -> None:
        """Both directions, with no step, since many steps at once would not fit in memory."""
        if self._compiler:
            import_module("torch._functorch.config").force_non_lazy_backward_lowering = True  # type: ignore[attr-defined]
            with suppress(_NotYet):
                self._loss()
        self._may_run = True

    def warm_up(self) -> dict[str, Any]:
        losses = [self._step().item() for _ in range(LOSS_STEPS)]
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self._step()
        peak = (torch.cuda.max_memory_allocated() - resting) / 2**20
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return {"losses": losses, "peak_mib": peak, "graphs": self._graphs}

    def clock_milliseconds(self) -> float:
        self._step()  # the process has been idle, and may have no memory in its cache
        return milliseconds(self._step)

    def device_milliseconds(self) -> float:
        """The step as a CUDA graph, which does not wait for the host."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._step()
        graph.replay()
        return statistics.median(milliseconds(graph.replay) for _ in range(3))

    def _backend(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        if self._compiler == "nbnorm":
            compiled = import_module("nbnorm.torch.compiler").backend(graph, inputs)
        else:
            compiled = import_module("torch._dynamo").lookup_backend("inductor")(graph, inputs)
        self._graphs += 1

        def run(*arguments: Any) -> Any:
            if not self._may_run:
                raise _NotYet
            return compiled(*arguments)

        return run

    def _loss(self) -> Any:
        with torch.autocast(DEVICE, torch.float16, cache_enabled=False):
            y = self._forward(self._x)
            if y.ndim == 2:
                return torch.nn.functional.cross_entropy(y, self._labels)
            return y.square().mean(dtype=torch.float32)

    def _step(self) -> Any:
        loss = self._loss()
        self._optimizer.zero_grad()
        (64 * loss).backward()  # a fixed scale, since GradScaler reads back from the device
        self._optimizer.step()
        return loss.detach()


def milliseconds(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / STEPS_A_ROUND


def _serve(pipe: Any, network: Network, model: Model) -> None:
    trainer = Trainer(network, model)
    while True:
        pipe.send(getattr(trainer, pipe.recv())())


class Worker:
    """A `Trainer` in its process. If that fails it prints why, and the others go on."""

    def __init__(self, network: Network, model: Model) -> None:
        self.network, self.model = network, model
        self.results: dict[str, Any] = {}
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs, network, model), daemon=True)
        self._process.start()
        theirs.close()

    def prepare(self, room: threading.Semaphore, deadline: float) -> None:
        start = time.monotonic()
        self.ask("compile", deadline - start)
        with room:
            self.results |= self.ask("warm_up", deadline - time.monotonic()) or {}
        if "error" not in self.results:
            self._say(f"ready after {time.monotonic() - start:.0f} s")

    def ask(self, method: str, seconds: float = 60) -> Any:
        """None once it has failed."""
        if "error" in self.results:
            return None
        why = "failed"
        with suppress(EOFError, OSError):
            self._pipe.send(method)
            if self._pipe.poll(max(seconds, 0)):
                return self._pipe.recv()
            why = "ran out of time"
        self.results["error"] = f"{method} {why}"
        self._say(self.results["error"])
        self.end()
        return None

    def end(self) -> None:
        self._process.kill()
        self._process.join()

    def _say(self, news: str) -> None:
        print(f"{self.network}, {self.model.name}: {news}", file=sys.stderr, flush=True)


def measure(wave: list[Comparison], patience: float) -> Iterator[list[Worker]]:
    """Each comparison's workers, with their results."""
    compilations = sum(bool(model.compiler) for _, models in wave for model in models)
    threads = math.ceil((os.cpu_count() or 1) / max(compilations, 1))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    teams = [[Worker(network, model) for model in models] for network, models in wave]
    workers, deadline = [each for team in teams for each in team], time.monotonic() + patience
    room = threading.Semaphore(max(torch.cuda.mem_get_info()[0] // BYTES_A_STEP, 1))
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda worker: worker.prepare(room, deadline), workers))
    for team in teams:
        # By turns, so that a drift in the clocks hits all alike.
        rounds = [[each.ask("clock_milliseconds") for each in team] for _ in range(ROUNDS)]
        for worker, times in zip(team, zip(*rounds, strict=True), strict=True):
            if None not in times:
                worker.results["clock_ms"] = statistics.median(times)
            if device := worker.ask("device_milliseconds"):
                worker.results["device_ms"] = device
            worker.end()
        yield team


def waves(comparisons: list[Comparison], jobs: int) -> Iterator[list[Comparison]]:
    wave: list[Comparison] = []
    for comparison in comparisons:
        if wave and sum(len(models) for _, models in (*wave, comparison)) > jobs:
            yield wave
            wave = []
        wave.append(comparison)
    yield wave


def lines_of(team: list[Worker]) -> Iterator[list[str]]:
    """A speed-up is over the fastest baseline."""
    baselines = [each.results for each in team if each.model.is_baseline]
    for worker in team:
        results, ours, cells = worker.results, not worker.model.is_baseline, []
        for key in "device_ms", "clock_ms":
            cell = f"{results[key]:.1f} ms" if key in results else results["error"]
            if ours and all(key in each for each in (results, *baselines)):
                cell += f", {min(each[key] for each in baselines) / results[key]:.2f}x"
            cells.append(cell)
        pairs = zip(results.get("losses", ()), baselines[0].get("losses", ()), strict=False)
        gaps = [abs(a - b) for a, b in pairs] if ours else []
        yield [
            str(worker.network) if worker is team[0] else "",
            worker.model.name,
            *cells,
            f"{results['peak_mib']:.0f}" if "peak_mib" in results else "",
            f"{torch.tensor(gaps).max():.4f}" if gaps else "",  # Python's max can drop a NaN
        ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.networks", description=__doc__)
    add, names = parser.add_argument, list(dict.fromkeys(network.name for network in NETWORKS))
    add("--network", choices=names, nargs="+", action="extend", help="by default all")
    add("--layout", choices=["NHWC", "NCHW"], help="resnet50 has both")
    add("--only", choices=["eager", "compiled"], help="compiling takes minutes")
    add("--batch", type=int, nargs="+", action="extend", help="0 is each network's own")
    add("--jobs", type=int, default=os.cpu_count(), help="processes at once, of some 4 GB each")
    add("--patience", type=float, default=1800, help="seconds that they have to compile in")
    add("--out", type=Path, default=Path("bench-results"), help="for JSON")
    return parser.parse_args()


def main() -> None:
    options = parse()
    networks = dict.fromkeys(
        network._replace(batch=batch or network.batch)
        for batch in options.batch or [0]
        for network in NETWORKS
        if network.name in (options.network or [network.name])
        and options.layout in (None, network.layout)
    )
    modes = [options.only] if options.only else ["eager", "compiled"]
    comparisons = [(network, models_of(network, mode)) for mode in modes for network in networks]
    if not comparisons:
        sys.exit("none of these networks has that layout")
    options.out.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    print(markdown([HEADS]), flush=True)
    results: dict[str, dict[str, Any]] = {}
    for wave in waves(comparisons, options.jobs):
        for team in measure(wave, options.patience):
            for worker in team:
                results.setdefault(str(worker.network), {})[worker.model.name] = worker.results
            (options.out / "networks.json").write_text(json.dumps(results))
            print(*map(markdown_row, lines_of(team)), sep="\n", flush=True)
    sys.exit(any("error" in each for models in results.values() for each in models.values()))


if __name__ == "__main__":
    main()
