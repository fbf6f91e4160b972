"""Time tensors that are not dense in x's layout, beside the same values dense."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

import nbnorm

from .output.tables import markdown
from .suites import DTYPES, LAYOUTS
from .timing import device_microseconds, random_tensor, rotating_inputs

SHAPES = (64, 32, 160, 160), (64, 128, 40, 40), (64, 256, 20, 20)  # of YOLOv8s's slices
NORMS: dict[str, Callable[..., Any]] = {
    "batch": nbnorm.batch_norm,
    "group": partial(nbnorm.group_norm, num_groups=8),
}
AGREEMENT = 1e-2  # of a result's norm

Inputs = Sequence[tuple[Any, Any]]  # x and dy


class Times(NamedTuple):
    """In microseconds."""

    dense: float
    sliced: float
    crossed: float  # with dy in the other layout
    copy: float


def as_half_of_a_wider_one(tensor: Any, dtype: str, layout: str) -> Any:
    samples, channels, *plane = tensor.shape
    return random_tensor((samples, 2 * channels, *plane), dtype, layout)[:, channels:].copy_(tensor)


def both_ways(norm: str, x: Any, dy: Any) -> tuple[Any, Any]:
    y, saved = NORMS[norm](x, activation="silu")
    return y, nbnorm.batch_norm_backward(dy, saved).dx


def checked_microseconds(norm: str, inputs: Inputs, dense: Inputs) -> float:
    call = partial(both_ways, norm)
    for got, expected in zip(call(*inputs[0]), call(*dense[0]), strict=True):
        if not (got.float() - expected).norm() <= AGREEMENT * expected.float().norm():
            raise AssertionError("the results differ from those of the dense tensors")
    return device_microseconds(call, inputs)


def measure(norm: str, shape: tuple[int, ...], dtype: str, layout: str) -> Times:
    (other,), dense = set(LAYOUTS) - {layout}, rotating_inputs(shape, dtype, layout)
    half = partial(as_half_of_a_wider_one, dtype=dtype, layout=layout)
    timed = partial(checked_microseconds, norm, dense=dense)
    whole, sliced = timed(dense), timed([(half(x), half(dy)) for x, dy in dense])
    crossed = timed([(x, random_tensor(shape, dtype, other).copy_(dy)) for x, dy in dense])
    return Times(whole, sliced, crossed, device_microseconds(lambda _, dy: dy.clone(), dense))


def row(title: str, times: Times) -> list[str]:
    whole, sliced, crossed, copy = times
    figures = f"{sliced:.0f}, {whole / sliced:.2f}x", f"{crossed - whole:.0f}", f"{copy:.0f}"
    return [title, f"{whole:.0f}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.seams", description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float16")
    dtype = parser.parse_args().dtype
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", dtype, sep=", ")
    lines = [["Layer", "Dense, us", "Slices, us", "More for a transposed dy, us", "A copy, us"]]
    for norm, layout in product(NORMS, LAYOUTS):
        times = {"x".join(map(str, shape)): measure(norm, shape, dtype, layout) for shape in SHAPES}
        times["all three"] = Times(*map(sum, zip(*times.values(), strict=True)))
        lines += [row(f"{name}, {norm}, {layout}", each) for name, each in times.items()]
    print(markdown(lines))


if __name__ == "__main__":
    main()
