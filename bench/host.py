"""What a call costs the host: each time, and the first time in a process."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import torch

import nbnorm

SHAPE = (8, 16, 8, 8)
CALLS, ROUNDS = 500, 15

FIRST_CALL = f"""
import time, cupy
x = cupy.arange({SHAPE[0] * SHAPE[1] * SHAPE[2] * SHAPE[3]}, dtype="float32").reshape{SHAPE}
cupy.cuda.Device().synchronize()
start = time.perf_counter()
import nbnorm
nbnorm.batch_norm(x)
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""


def forward_microseconds() -> dict[str, float]:
    """A training forward with all four per-channel arrays. The rounds alternate between the two."""
    x, *per_channel = (torch.rand(shape, device="cuda") for shape in (SHAPE, *[SHAPE[1]] * 4))
    own_x, weight, bias, mean, variance = (cupy.asarray(a).copy() for a in (x, *per_channel))
    calls: dict[str, Callable[[], Any]] = {
        "nbnorm": lambda: nbnorm.batch_norm(
            own_x, weight, bias, running_mean=mean, running_var=variance
        ),
        "torch": lambda: torch.nn.functional.batch_norm(x, *per_channel, True),
    }
    rounds = [[_round(call) for call in calls.values()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def first_call_seconds() -> float:
    """From `import nbnorm` to the first result, in a process that finds its kernels on disk."""
    command, root = [sys.executable, "-c", FIRST_CALL], Path(__file__).parent.parent
    runs = [subprocess.run(command, cwd=root, capture_output=True, check=True) for _ in range(2)]
    return float(runs[-1].stdout)


def _round(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS
