"""Time the plain kernels, and a training forward at each stage from them to the persistent one."""

import argparse
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

import nbnorm
from nbnorm.backends import CudaBackend, PlainBackend
from nbnorm.cli.check.report import shape_text
from nbnorm.cli.info import gather
from nbnorm.cli.networks import RESNET50, shapes
from nbnorm.kernels import checks
from nbnorm.kernels.gpu.policy import Policy
from nbnorm.kernels.tensor.context import context_of

from .darknet import EPS, KERNELS, arguments, check
from .peers.batch_norm import IMPLEMENTATIONS, Layer, NoEngineError
from .suites import ENGINES
from .timing import device_microseconds, rotating_inputs

LAYERS = {"16 channels": (128, 16, 112, 112), "1,024 channels": (128, 1024, 14, 14)}


def plain(name: str) -> Callable[..., Any]:
    """The plain kernel, called as its tuned function is."""
    accepted = inspect.signature(getattr(nbnorm.kernels, name)).parameters

    def call(*given: Any, **options: Any) -> Any:
        arrays = [a.flatten(2) if a.dim() == 4 and len(a) > 1 else a.flatten() for a in given]
        x = max(arrays, key=torch.numel)
        defaults = {"ddof": 1, "eps": EPS, "out": x.new_empty(x.shape[1])}
        options = {key: value for key, value in (defaults | options).items() if key in accepted}
        with context_of(checks.floats(x, "x")) as ctx:
            PlainBackend().run(ctx, name, *arrays, **options)
        return options.get("out")

    return call


def plain_shares(shape: tuple[int, ...]) -> dict[str, float]:
    """Each plain kernel's bandwidth, as a share of a copy's."""
    inputs = rotating_inputs(shape, "float32", "NCHW")
    copy, shares = device_microseconds(lambda x, delta: x * 1, inputs), {}
    for name, (passes, _) in KERNELS.items():
        calls = [arguments(name, *pair) for pair in inputs]
        check(name, calls[0], "float32", plain(name))
        shares[name] = passes / device_microseconds(plain(name), calls) * copy / 2
    return shares


def in_a_row(kernel: Callable[[str], Any], layer: Layer, x: Any, _: Any) -> tuple[Any]:
    """Darknet's forward, which works in place."""
    mean = kernel("fast_mean")(x)
    kernel("normalize")(x, mean, kernel("fast_variance")(x, mean, ddof=0))
    kernel("scale_bias")(x, layer.weight)
    kernel("add_bias")(x, layer.bias)
    return (x,)


def ladder(shape: tuple[int, ...]) -> dict[str, float]:
    """Microseconds for a training forward in float32 NCHW, once its y has been checked."""
    inputs = rotating_inputs(shape, "float32", "NCHW")
    layer = Layer(*(torch.rand(shape[1], device="cuda") + 0.5 for _ in range(4)))
    running = {"running_mean": layer.running_mean, "running_var": layer.running_var}

    def ours(backend: CudaBackend, x: Any, _: Any) -> Any:
        return nbnorm.batch_norm(x, *layer[:2], **running, backend=backend)

    def timed(forward: Callable[..., Any]) -> float:
        x, wide = inputs[0][0], [values.double() for values in layer[:2]]
        exact = torch.nn.functional.batch_norm(x.double(), None, None, *wide, True)
        torch.testing.assert_close(forward(x.clone(), None)[0], exact.float(), rtol=0, atol=1e-4)
        return device_microseconds(forward, inputs)

    cudnn = []
    for name, kind in IMPLEMENTATIONS.items():
        if "cudnn" in name:
            with suppress(NoEngineError):  # as on a card older than sm_80
                cudnn += kind.variants(layer, "plain", inputs[0][0], ENGINES)
    return {
        "plain kernels": timed(partial(in_a_row, plain, layer)),
        "the tuned ten": timed(partial(in_a_row, partial(getattr, nbnorm.kernels), layer)),
        "multipass": timed(partial(ours, CudaBackend(Policy("nchw_multipass")))),
        "persistent": timed(partial(ours, CudaBackend(Policy("nchw_persistent")))),
        "cuDNN": min(timed(mode.forward) for mode in cudnn),
        "a copy": device_microseconds(lambda x, _: x * 1, inputs),
    }


def draw(ladders: dict[str, dict[str, float]], path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 2.6), sharey=True, layout="constrained")
    for axes, (title, times) in zip(panels, ladders.items(), strict=True):
        bars = axes.barh(list(times), list(times.values()), color=["C0"] * 4 + ["C1", "0.6"])
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.margins(x=0.12)
        axes.set(title=f"{title}: {shape_text(LAYERS[title])}", xlabel="training forward, µs")
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ladder", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="for the plot")
    out, facts = parser.parse_args().out, gather()
    for reason in facts["missing"].values():
        parser.error(reason)
    wide = [shape for shape in shapes(RESNET50, 128) if shape[1] >= 256]
    shares = {shape_text(shape): plain_shares(shape) for shape in wide}
    print(f"{'share of a copy':<20}", *(f"{shape:>15}" for shape in shares))
    for name in KERNELS:
        print(f"{name:<20}", *(f"{column[name]:15.0%}" for column in shares.values()))
    ladders = {title: ladder(shape) for title, shape in LAYERS.items()}
    out.mkdir(parents=True, exist_ok=True)
    (out / "ladder.json").write_text(json.dumps({**facts, "plain": shares, "ladders": ladders}))
    draw(ladders, out / "ladder.png")


if __name__ == "__main__":
    main()
