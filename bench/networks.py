"""Time whole training steps of public networks, each way that `nbnorm.torch.compare` knows.

Each network has a process of its own. They compile side by side, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import math
import multiprocessing
import os
import sys
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

import nbnorm.torch
from nbnorm.torch.reporting.table import Comparison, Row
from nbnorm.torch.reporting.trials import WAYS, default_loss

from .output.tables import markdown

DEVICE = "cuda"
LOSS_SCALE = 64  # fixed, since GradScaler reads back from the device
CORES = os.cpu_count() or 1
PEERS = {"convert": "stock", "nbnorm": "inductor", "nbnorm+graphs": "inductor+graphs"}


class Network(NamedTuple):
    library: str
    name: str
    batch: int
    sample: tuple[int, ...] = (3, 224, 224)
    layout: str = "NHWC"
    stock_prefers_nchw: bool = False  # as torch's group and instance norm do

    def __str__(self) -> str:
        return f"{self.name}, {self.layout}, batch {self.batch}"


class Job(NamedTuple):
    network: Network
    ways: list[str]
    layout: str
    tuned: bool = False  # Inductor searches for its kernels' settings

    def __str__(self) -> str:
        return f"{self.network._replace(layout=self.layout)}{', tuned' * self.tuned}"


class Result(NamedTuple):
    comparison: Comparison
    launch_microseconds: float  # how fast the host was


NETWORKS = (
    Network("torchvision", "resnet50", 128),
    Network("torchvision", "resnet50", 128, layout="NCHW"),
    Network("torchvision", "resnet50", 16),
    Network("torchvision", "mobilenet_v2", 256),
    Network("timm", "efficientnet_b0", 256),
    Network("timm", "cspdarknet53", 128, (3, 256, 256)),
    Network("torchvision", "densenet121", 128),
    Network("ultralytics", "yolov8s", 64, (3, 640, 640)),
    Network("timm", "resnet50_gn", 128, stock_prefers_nchw=True),
    Network("diffusers", "vae_decoder", 8, (4, 32, 32), stock_prefers_nchw=True),
    Network("diffusers", "unet", 8, (3, 256, 256), stock_prefers_nchw=True),
    Network("monai", "dynunet", 2, (1, 128, 128, 128), stock_prefers_nchw=True),
)


class Denoiser(torch.nn.Module):  # type: ignore[misc]
    """The DDPM U-Net of 114M parameters without its attention, and with fixed time steps."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = import_module("diffusers").UNet2DModel(
            block_out_channels=(128, 128, 256, 256, 512, 512),
            down_block_types=("DownBlock2D",) * 6,
            up_block_types=("UpBlock2D",) * 6,
            add_attention=False,
        )

    def forward(self, x: Any) -> Any:
        return self.unet(x, torch.arange(len(x), device=x.device), return_dict=False)


def build(network: Network) -> Any:
    modules: dict[str, Any] = sys.modules
    modules["kernels"] = None  # diffusers would take the checkout's folder for Hugging Face's
    if network.name == "unet":
        return Denoiser()
    if network.library == "ultralytics":
        detector = import_module("ultralytics.nn.tasks").DetectionModel
        return detector(f"{network.name}.yaml", verbose=False)
    if network.library == "diffusers":
        decoder = import_module("diffusers.models.autoencoders.vae").Decoder
        return decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), 2)
    if network.library == "monai":
        unet = import_module("monai.networks.nets").DynUNet
        return unet(3, 1, 4, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320])
    if network.library == "timm":
        return import_module("timm").create_model(network.name)
    return import_module("torchvision.models").get_model(network.name)


class Turns:
    """Lets one process at a time use the GPU, once the host's cores are mostly idle.

    It works through files, whose locks do not outlive a process that crashes.
    """

    def __init__(self, folder: Path, jobs: list[Job]) -> None:
        self._folder, self._jobs = folder, jobs

    def has_compiled(self, job: Job) -> None:
        (self._folder / f"{self._jobs.index(job)}.compiled").touch()

    def take(self, job: Job, held: ExitStack) -> None:
        self.has_compiled(job)
        while len(self._jobs) - len([*self._folder.glob("*.compiled")]) > CORES // 8:
            time.sleep(1)
        fcntl.flock(held.enter_context((self._folder / "gpu").open("w")), fcntl.LOCK_EX)


def run(job: Job, turns: Turns) -> Result:
    """SGD under float16 autocast, on one batch.

    cuDNN chooses convolutions by its heuristics: timed beside other processes, they would vary.
    """
    # The backward, too, is compiled before the process takes its turn.
    import_module("torch._functorch.config").force_non_lazy_backward_lowering = True  # type: ignore[attr-defined]
    if job.tuned:
        inductor: Any = import_module("torch._inductor.config")
        inductor.max_autotune_pointwise = inductor.coordinate_descent_tuning = True
    torch.manual_seed(0)
    network, layout = job.network, torch.contiguous_format
    if job.layout == "NHWC":
        layout = torch.channels_last if len(network.sample) == 3 else torch.channels_last_3d
    model = build(network).to(DEVICE, memory_format=layout)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):  # Inductor would draw other masks
            layer.p = 0.0
    x = torch.randn(network.batch, *network.sample, device=DEVICE).to(memory_format=layout)
    launches = []
    with ExitStack() as held, torch.autocast(DEVICE, torch.float16):

        def before_timing() -> None:
            turns.take(job, held)
            launches.append(launch_microseconds())

        comparison = nbnorm.torch.compare(
            model,
            x,
            loss=partial(scaled_loss, torch.randint(1000, (network.batch,), device=DEVICE)),
            optimizer=partial(torch.optim.SGD, lr=1e-5, momentum=0.9, fused=True),
            ways=job.ways,
            before_timing=before_timing,
        )
    return Result(comparison, *launches)


def scaled_loss(labels: Any, y: Any) -> Any:
    if torch.is_tensor(y) and y.ndim == 2:
        return LOSS_SCALE * torch.nn.functional.cross_entropy(y, labels)
    return LOSS_SCALE * default_loss(y)


def launch_microseconds() -> float:
    """The host's time for one of torch's smallest operators."""
    times = timeit.repeat(torch.zeros(1, device=DEVICE).neg, number=500, repeat=9)
    return sorted(times)[len(times) // 2] / 500 * 1e6


def run_all(jobs: list[Job]) -> Iterator[tuple[Job, Result]]:
    """As they end. A job that fails prints why, and the others go on."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(math.ceil(2 * CORES / len(jobs)))
    with TemporaryDirectory() as folder:
        turns, futures = Turns(Path(folder), jobs), {}
        for job in jobs:
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            futures[process.submit(run, job, turns)] = job
            process.shutdown(wait=False)  # it ends with its job, and so frees the GPU's memory
        for future in as_completed(futures):
            turns.has_compiled(job := futures[future])
            if error := future.exception():
                print(f"{job.network} failed: {error!r}", file=sys.stderr)
            else:
                yield job, future.result()


def jobs_of(network: Network, ways: list[str], tuned: bool) -> Iterator[Job]:
    yield Job(network, ways, network.layout)
    if network.stock_prefers_nchw and "stock" in ways:
        yield Job(network, ["stock"], "NCHW")
    if tuned and "inductor" in ways:
        yield Job(network, ["inductor", "inductor+graphs"], network.layout, tuned=True)


def table(way: str, comparisons: dict[Network, list[Comparison]]) -> str:
    """One of our ways beside its peer, with the layout and the tuning that suit the peer best."""
    lines = [["Network", "Device, ms", "Clock, ms", "Peak, MiB", "Loss"]]
    for network, own in comparisons.items():
        ours, peer = _fastest(way, own), _fastest(PEERS[way], own)
        if ours and peer:
            peaks = (f"{(row.peak_bytes or 0) / 2**20:.0f}" for row in (peer, ours))
            times = _gain(peer.device_ms, ours.device_ms), _gain(peer.clock_ms, ours.clock_ms)
            losses = (f"{(row.loss or 0) / LOSS_SCALE:.5g}" for row in (peer, ours))
            lines.append([str(network), *times, " to ".join(peaks), " and ".join(losses)])
    return f"{WAYS[PEERS[way]].title}, then {WAYS[way].title}:\n\n{markdown(lines)}"


def _fastest(way: str, comparisons: list[Comparison]) -> Row | None:
    rows = [each.rows[way] for each in comparisons if way in each.rows]
    return min((row for row in rows if not row.failure), key=_clock, default=None)


def _clock(row: Row) -> float:
    return row.clock_ms or math.inf


def _gain(before: float | None, after: float | None) -> str:
    return f"{before:.1f} to {after:.1f}, {before / after:.2f}x" if before and after else "-"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.networks", description=__doc__)
    add, names = parser.add_argument, list(dict.fromkeys(network.name for network in NETWORKS))
    add("--network", choices=names, nargs="+", action="extend", help="by default all")
    add("--layout", choices=["NHWC", "NCHW"], help="resnet50 has both")
    add("--only", choices=["eager", "compiled"], help="compiling takes minutes")
    add("--tuned", action="store_true", help="Inductor with its tuning too; minutes for each")
    add("--batch", type=int, nargs="+", action="extend", help="0 is each network's own")
    add("--jobs", type=int, default=CORES, help="processes at once, of some 6 GB each")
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
    if not networks:
        sys.exit("none of these networks has that layout")
    kinds = {name: "compiled" if way.compiled else "eager" for name, way in WAYS.items()}
    ways = [name for name, kind in kinds.items() if options.only in (None, kind)]
    jobs = [job for network in networks for job in jobs_of(network, ways, options.tuned)]
    options.out.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    comparisons: dict[Network, list[Comparison]] = {network: [] for network in networks}
    records: dict[str, Any] = {}
    for start in range(0, len(jobs), options.jobs):
        for job, (comparison, launch) in run_all(jobs[start : start + options.jobs]):
            print(f"\n{job}; a launch takes the host {launch:.1f} us\n{comparison}", flush=True)
            comparisons[job.network].append(comparison)
            records[str(job)] = asdict(comparison) | {"launch_microseconds": launch}
            (options.out / "networks.json").write_text(json.dumps(records))
    for way in filter(ways.__contains__, PEERS):
        print(f"\n{table(way, comparisons)}")
    rows = [row for own in comparisons.values() for each in own for row in each.rows.values()]
    sys.exit(len(records) < len(jobs) or any(row.failure for row in rows))


if __name__ == "__main__":
    main()
