"""Time Darknet's ten kernels, as shares of the bandwidth of a copy in the same run."""

from __future__ import annotations

import argparse
import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbnorm import kernels
from nbnorm.cli.check.report import shape_text
from nbnorm.cli.info import gather
from nbnorm.testing.oracle.tolerances import TOLERANCE

from .suites import DTYPES, LAYOUTS

SHAPES = [(128, 256, 28, 28), (128, 256, 56, 56)]  # 51 and 206 MB in float16
EPS, AXES = 1e-5, (0, 2, 3)


def _total(values: Any) -> Any:
    return values.sum(AXES, keepdim=True)


def _count(x: Any) -> int:
    return x.numel() // x.shape[1]


def _invstd(variance: Any) -> Any:
    return (variance + EPS).rsqrt()


# For each kernel, its passes over a tensor, and its formula with the kernel's own argument names.
KERNELS: dict[str, tuple[int, Callable[..., Any]]] = {
    "fast_mean": (1, lambda x: _total(x) / _count(x)),
    "fast_variance": (1, lambda x, mean: _total((x - mean) ** 2) / (_count(x) - 1)),
    "normalize": (2, lambda x, mean, variance: (x - mean) * _invstd(variance)),
    "scale_bias": (2, lambda x, scales: x * scales),
    "add_bias": (2, lambda x, biases: x + biases),
    "backward_bias": (1, lambda bias_updates, delta: bias_updates + _total(delta)),
    "backward_scale": (
        2,
        lambda x_norm, delta, scale_updates: scale_updates + _total(x_norm * delta),
    ),
    "fast_mean_delta": (1, lambda delta, variance: -_total(delta) * _invstd(variance)),
    "fast_variance_delta": (
        2,
        lambda x, delta, mean, variance: -_total(delta * (x - mean)) * _invstd(variance) ** 3 / 2,
    ),
    "normalize_delta": (
        3,
        lambda x, mean, variance, mean_delta, variance_delta, delta: (
            delta * _invstd(variance) + (2 * variance_delta * (x - mean) + mean_delta) / _count(x)
        ),
    ),
}
IN_PLACE = {  # the position of what they write
    **dict.fromkeys(("normalize", "scale_bias", "add_bias", "backward_bias"), 0),
    **dict.fromkeys(("backward_scale", "normalize_delta"), -1),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.darknet", description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--json", type=Path, help="write every time to this file")
    options = parser.parse_args()
    facts = gather()
    if "cuda" in facts["missing"]:
        parser.error(facts["missing"]["cuda"])

    print(*facts["devices"][1:], facts["versions"], sep="\n")
    everything = []
    for shape in SHAPES:
        columns = [
            measure(shape, dtype, layout)
            for dtype in options.dtype or ("float16", "float32")
            for layout in options.layout or LAYOUTS
        ]
        print_table(shape, columns)
        everything += columns
    if options.json:
        options.json.write_text(json.dumps({**facts, "results": everything}, indent=1))


def measure(shape: tuple[int, ...], dtype: str, layout: str) -> dict[str, Any]:
    """Microseconds for a copy and for each kernel, once its result has been checked."""
    from .timing import device_microseconds, rotating_inputs  # --help should not need PyTorch

    inputs = rotating_inputs(shape, dtype, layout)
    calls = {name: [arguments(name, *pair) for pair in inputs] for name in KERNELS}
    for name in KERNELS:
        check(name, calls[name][0], dtype, getattr(kernels, name))
    times = {"copy": device_microseconds(lambda x, delta: x * 1, inputs)}
    times |= {name: device_microseconds(getattr(kernels, name), calls[name]) for name in KERNELS}
    nbytes = math.prod(shape) * inputs[0][0].element_size()
    return {"shape": shape, "dtype": dtype, "layout": layout, "bytes": nbytes, "times": times}


def arguments(name: str, x: Any, delta: Any) -> tuple[Any, ...]:
    """Per-filter values lie near 1, so that repeated calls in place stay finite."""
    import torch

    tensors = {"x": x, "x_norm": x, "delta": delta}

    def per_filter(argument: str) -> Any:
        values = 0.98 + 0.04 * torch.rand((1, x.shape[1], 1, 1), device=x.device)
        # Otherwise their terms would be too small for the check to see.
        return values * (_count(x) / 8) if argument.endswith("_delta") else values

    names = inspect.signature(KERNELS[name][1]).parameters
    return tuple(tensors[each] if each in tensors else per_filter(each) for each in names)


def check(name: str, given: tuple[Any, ...], dtype: str, kernel: Callable[..., Any]) -> None:
    exact = KERNELS[name][1](*(array.double() for array in given))
    copies = [array.clone() for array in given]
    result = kernel(*copies)
    result = copies[IN_PLACE[name]] if name in IN_PLACE else result
    tolerance = TOLERANCE[str(result.dtype).removeprefix("torch.")]
    error = (result.reshape(exact.shape) - exact).abs().max().item()
    if not error <= tolerance * exact.abs().max().item():
        raise SystemExit(f"{name} is off by {error:.2g} in {dtype}")


def print_table(shape: tuple[int, ...], columns: list[dict[str, Any]]) -> None:
    def line(label: str, cells: list[str]) -> None:
        print(f"{label:<20}", *(f"{cell:>15}" for cell in cells))

    print()
    line(shape_text(shape), [f"{column['dtype']} {column['layout']}" for column in columns])
    line("tensor", [f"{column['bytes'] / 1e6:.0f} MB" for column in columns])
    line("copy", [f"{2e-3 * each['bytes'] / each['times']['copy']:,.0f} GB/s" for each in columns])
    for name, (passes, _) in KERNELS.items():
        pairs = [(column["times"][name], column["times"]["copy"]) for column in columns]
        line(name, [f"{time:.1f} us {passes / time * copy / 2:4.0%}" for time, copy in pairs])


if __name__ == "__main__":
    main()
