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


class Site(NamedTuple):
    """Where a norm layer stands: its input's shape, and which norm it is."""

    shape: tuple[int, ...]
    norm: Literal["batch", "group", "instance"] = "batch"
    groups: int | None = None  # in a sample


def _group(groups: int, *shape: int) -> Site:
    return Site(shape, "group", groups)


def _instance(*shape: int) -> Site:
    return Site(shape, "instance", shape[1])


# As in diffusion U-Nets, their VAEs, a ResNet, medical 3-D networks and style transfer.
GROUP_NORMS = [
    _group(32, 16, 320, 64, 64),
    _group(32, 16, 640, 32, 32),
    _group(32, 16, 1280, 16, 16),
    _group(32, 2, 320, 128, 128),
    _group(32, 8, 128, 256, 256),
    _group(32, 1, 128, 1024, 1024),
    _group(32, 128, 256, 56, 56),
    _instance(2, 32, 128, 128, 128),
    _instance(2, 128, 32, 32, 32),
    _instance(16, 64, 256, 256),
    _instance(16, 256, 64, 64),
]
ODD_GROUP_NORMS = [
    _group(8, 1024, 512, 7, 7),
    _group(8, 1024, 512),
    _group(32, 1, 32, 64, 64),
    _group(1, 64, 256, 14, 14),
    _group(4, 20, 100, 35, 45),
    _group(32, 128, 2048, 7, 7),
    _group(32, 128, 1024, 14, 14),
    _instance(128, 512, 7, 7),
    _instance(1, 64, 256, 256),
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
_PLAIN_AND_SILU: tuple[Work, ...] = ("plain", "silu")
HALF_GROUPS = [Group(d, o, work) for d in _HALVES for o in LAYOUTS for work in _PLAIN_AND_SILU]


def suites(batch: int) -> dict[str, tuple[list[Group], dict[Site, int]]]:
    """For each suite, its groups of rows, and its sites with how many layers have each."""
    return {
        "resnet50": (RESNET_GROUPS, _batch_norms(shapes(RESNET50, batch))),
        "yolo": (SINGLE_GROUPS, _batch_norms(shapes(YOLO, 16))),
        "odd": (SINGLE_GROUPS, dict.fromkeys(map(Site, ODD_SHAPES), 1)),
        "group": (HALF_GROUPS, dict.fromkeys(GROUP_NORMS, 1)),
        "odd-group": (HALF_GROUPS, dict.fromkeys(ODD_GROUP_NORMS, 1)),
    }


def _batch_norms(counts: dict[tuple[int, ...], int]) -> dict[Site, int]:
    return {Site(shape): count for shape, count in counts.items()}
