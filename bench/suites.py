"""What is measured."""

from __future__ import annotations

from typing import Literal, NamedTuple

from nbnorm.cli.networks import RESNET50, YOLO, shapes

Work = Literal["plain", "relu", "add+relu", "silu", "inference"]
DTYPES = ("float32", "float16", "bfloat16")  # those that networks are trained in
LAYOUTS = ("NCHW", "NHWC")
ENGINES = 3  # of those that cuDNN's graph API offers, in its heuristic's order

ODD_SHAPES = [
    (4096, 1024),
    (1048576, 64),
    (256, 4096),
    (125000, 50),
    (136000, 16, 16),
    (32, 512, 1000),
    (64, 3, 224, 224),
    (64, 58, 28, 28),
    (128, 240, 14, 14),
    (2, 256, 50, 76),
    (2, 32, 128, 128, 128),
]


class Group(NamedTuple):
    dtype: str
    layout: str
    work: Work = "plain"


SINGLE_GROUPS = [Group(dtype, layout) for dtype in ("float32", "float16") for layout in LAYOUTS]
_HALVES = "float16", "bfloat16"
_ACTIVATIONS: tuple[Work, ...] = ("relu", "silu")
RESNET_GROUPS = [
    *SINGLE_GROUPS,
    *(Group("bfloat16", layout) for layout in LAYOUTS),
    *(Group(d, order, work) for work in _ACTIVATIONS for d in _HALVES for order in LAYOUTS),
    *(Group(dtype, "NHWC", "add+relu") for dtype in _HALVES),
    *(Group(d, order, "inference") for d in DTYPES for order in LAYOUTS),
]


def suites(batch: int) -> dict[str, tuple[list[Group], dict[tuple[int, ...], int]]]:
    """For each suite, its groups, and its shapes with how many layers have each."""
    return {
        "resnet50": (RESNET_GROUPS, shapes(RESNET50, batch)),
        "yolo": (SINGLE_GROUPS, shapes(YOLO, 16)),
        "odd": (SINGLE_GROUPS, dict.fromkeys(ODD_SHAPES, 1)),
    }
