"""Times an LSTM."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import cupy
import torch

from nbnorm import cudnn

from ..output.tables import Row
from .comparison import Calls, Setting, check

WIDTH, LAYERS, STEPS, BATCH = 512, 2, 100, 64
ROUNDS = 15
SETTINGS = [
    Setting("float16", "auto"),
    Setting("float32", "auto"),
    Setting("float32", "never"),
]


def time_lstm(setting: Setting) -> list[Row]:
    torch.backends.cudnn.allow_tf32 = setting.tensor_cores == "auto"
    sizes, dtype = (WIDTH, WIDTH, LAYERS), getattr(torch, setting.dtype)
    theirs = torch.nn.LSTM(*sizes).to("cuda", dtype)
    ours = cudnn.RNN("lstm", *sizes, dtype=setting.dtype, tensor_cores=setting.tensor_cores)
    ours.load_state_dict(theirs.state_dict())
    x, dy = torch.randn((2, STEPS, BATCH, WIDTH), device="cuda", dtype=dtype)
    our_x, our_dy = (cupy.asarray(tensor.cpu().numpy()) for tensor in (x, dy))
    leaves = [x.detach().requires_grad_(), *theirs.parameters()]

    def infer() -> Any:
        with torch.no_grad():
            return theirs.train(False)(x)[0]

    passes: dict[str, Calls] = {
        "inference": {"nbnorm": lambda: ours.forward(our_x, training=False)[0], "torch": infer},
        "forward and backward": {
            "nbnorm": lambda: ours.backward(our_dy, ours.forward(our_x)[3]).dx,
            "torch": lambda: torch.autograd.grad(theirs.train()(leaves[0])[0], leaves, dy)[0],
        },
    }
    rows = []
    for name, calls in passes.items():
        result = torch.from_numpy(calls["nbnorm"]().get())
        check(f"the LSTM's {name}, {setting},", result, calls["torch"]().cpu())
        rounds = [
            {side: microseconds_between_events(call) for side, call in calls.items()}
            for _ in range(ROUNDS)
        ]
        times = {side: statistics.median(each[side] for each in rounds) for side in calls}
        rows.append({"count": 1, "pass": name, **times})
    return rows


def microseconds_between_events(call: Callable[[], Any]) -> float:
    """On the default stream, which both libraries share. A first call lets the host get ahead."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
