"""Time the three norm problems of KernelBench's level 1: a float32 forward in NCHW.

They take up to 30 GB of the GPU's memory.
"""

from __future__ import annotations

import argparse
import copy
from typing import Any, NamedTuple

import torch
from torch import nn

import nbnorm.torch

from .output.tables import markdown
from .timing import device_microseconds

AGREEMENT = 1e-4  # KernelBench's own


class Problem(NamedTuple):
    number: int
    layer: nn.Module
    shape: tuple[int, ...]


PROBLEMS = (
    Problem(33, nn.BatchNorm2d(64), (64, 64, 512, 512)),
    Problem(34, nn.InstanceNorm2d(64), (112, 64, 512, 512)),
    Problem(35, nn.GroupNorm(8, 64), (112, 64, 512, 512)),
)


def row(problem: Problem) -> list[str]:
    stock, x = problem.layer.cuda(), torch.rand(problem.shape, device="cuda")
    ours = nbnorm.torch.convert(copy.deepcopy(stock), norms="all")
    if not ours(x).sub_(stock(x)).abs_().max() <= AGREEMENT:
        raise AssertionError(f"the results differ on problem {problem.number}")
    torch.cuda.empty_cache()
    calls: tuple[Any, ...] = stock, ours, torch.clone
    stock_ms, our_ms, copy_ms = (device_microseconds(call, [(x,)]) / 1e3 for call in calls)
    title = f"{problem.number}: {type(stock).__name__} of {'x'.join(map(str, problem.shape))}"
    return [
        title,
        f"{stock_ms:.1f}",
        f"{our_ms:.1f}",
        f"{stock_ms / our_ms:.2f}x",
        f"{copy_ms:.1f}",
    ]


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.kernelbench", description=__doc__).parse_args()
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    heads = ["Problem", "PyTorch, ms", "nbnorm, ms", "Speed-up", "A copy, ms"]
    with torch.no_grad():
        print(markdown([heads, *map(row, PROBLEMS)]))


if __name__ == "__main__":
    main()
