"""Run forward and backward on every back end found, and report errors and times."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..backends import BY_NAME, Backend
from ..backends.darknet import DarknetBackend
from ..cudnn.batch_norm.backend import MODES, CudnnBackend
from ..kernels.dtypes import FLOATS
from ..kernels.errors import BackendError
from ..testing.cases import Case, Results, worst_shares
from ..testing.tolerances import ErrorBound
from ..testing.transfer import LAYOUTS
from . import networks
from .display import progress_bar
from .errors import UsageError
from .info import gather
from .inputs import load_activations
from .report import Row, print_json, print_tables, shape_text
from .timing import microseconds

LAYOUT_ALIASES = {"channels_first": "nchw", "channels_last": "nhwc"}
# Batches for ResNet-50 and YOLO: the float64 reference on the host sets how long a check takes.
BATCHES_WITH_GPU, BATCHES_WITHOUT = (16, 2), (4, 1)
MOST_ELEMENTS = sys.maxsize // 8  # that NumPy can address in float64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--shape",
        type=_shape,
        action="append",
        help="as 32,64,56,56, channels second; may be repeated (default: ResNet-50's and YOLO's)",
    )
    source.add_argument("--input", type=Path, metavar="x.npy", help="your own activations")
    parser.add_argument(
        "--channel-axis", type=int, default=1, help="the axis of --input that holds the channels"
    )
    parser.add_argument(
        "--dtype",
        choices=FLOATS,
        action="append",
        help="may be repeated (default: float32, or that of --input)",
    )
    parser.add_argument(
        "--layout",
        type=lambda text: LAYOUT_ALIASES.get(text.lower().replace("-", "_"), text.lower()),
        choices=LAYOUTS,
        action="append",
        help="the order in memory (default: both)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(options: argparse.Namespace) -> int:
    facts = gather()
    backends = [backend for name, backend in BY_NAME.items() if name not in facts["missing"]]
    with_gpu = "cuda" not in facts["missing"]
    backends.append(DarknetBackend(on_host=not with_gpu))
    given = None if options.input is None else _given(options.input, options.channel_axis)
    shapes = _shapes(options, with_gpu) if given is None else [given.shape]
    dtypes = options.dtype or ["float32" if given is None else given.dtype.name]
    layouts = list(dict.fromkeys(options.layout or LAYOUTS))
    for shape in shapes:
        if prod(shape) == shape[1]:
            raise UsageError(f"training needs more than one value per channel, got shape {shape}")

    rows: list[Row] = []
    with progress_bar() as progress:
        task = progress.add_task("", total=len(dtypes) * len(shapes) * len(layouts) * len(backends))
        for dtype in dtypes:
            for shape in shapes:
                progress.update(task, description=f"{dtype} {shape_text(shape)}")
                x = _activations(shape) if given is None else given
                for row in _rows(Case.around(x.astype(FLOATS[dtype].numpy)), layouts, backends):
                    rows.append(row)
                    progress.advance(task)
    (print_json if options.json else print_tables)(rows, facts)
    return int(any(row.status == "wrong" for row in rows))


def _rows(case: Case, layouts: list[str], backends: list[Backend]) -> Iterator[Row]:
    bounds = case.bars()
    for layout in layouts:
        laid_out = replace(case, x=LAYOUTS[layout](case.x), dy=LAYOUTS[layout](case.dy))
        rows = {backend.name: _row(laid_out, bounds, layout, backend) for backend in backends}
        rival = rows["cudnn"].microseconds if "cudnn" in rows else None
        for row in rows.values():
            if rival and row.microseconds:
                row.speedup_over_cudnn = rival / row.microseconds
            yield row


def _row(case: Case, bounds: dict[str, ErrorBound], layout: str, backend: Backend) -> Row:
    row = Row(case.x.shape, case.x.dtype.name, layout, backend.name)
    try:
        if isinstance(backend, CudnnBackend):
            results = _in_fastest_modes(case, row)
        else:
            results = case.run(backend, backend.on_host)
            row.forward_us, row.backward_us = microseconds(case, backend)
    except BackendError as error:
        if not backend.peer:
            raise
        row.status, row.reason = "refused", str(error)
        return row
    row.share_of_bar = worst_shares(bounds, results)
    row.error = {name: bounds[name].largest_error(results[name]) for name in ("y", "dx")}
    if max(row.share_of_bar.values()) > 1:
        row.status = "inexact" if backend.peer else "wrong"
    return row


def _in_fastest_modes(case: Case, row: Row) -> Results:
    """Time each of cuDNN's modes, note in `row` the fastest for each direction, and run those."""
    times, refusals = {}, []
    for mode in MODES:
        try:
            if mode != "auto":
                times[mode] = microseconds(case, CudnnBackend(mode))
        except BackendError as error:
            refusals.append(str(error))
    if not times:
        raise BackendError(refusals[0])
    row.forward_us, forward = min((pair[0], mode) for mode, pair in times.items())
    row.backward_us, backward = min((pair[1], mode) for mode, pair in times.items())
    row.modes = {"forward": forward, "backward": backward}
    return case.run(CudnnBackend(forward), False, CudnnBackend(backward))


def _shapes(options: argparse.Namespace, with_gpu: bool) -> list[tuple[int, ...]]:
    if options.channel_axis != 1:
        raise UsageError("--channel-axis goes with --input; --shape has its channels second")
    resnet, yolo = BATCHES_WITH_GPU if with_gpu else BATCHES_WITHOUT
    default = [*networks.shapes(networks.RESNET50, resnet), *networks.shapes(networks.YOLO, yolo)]
    return list(options.shape or default)


def _activations(shape: tuple[int, ...]) -> Any:
    """Like a convolution's output: each channel has an offset and a spread of its own."""
    random = np.random.default_rng(1)
    per_channel = (shape[1],) + (1,) * (len(shape) - 2)
    x = random.standard_normal(shape, np.float32)
    x *= random.uniform(0.5, 2, per_channel).astype(np.float32)
    x += random.standard_normal(per_channel, np.float32)
    return x


def _given(path: Path, channel_axis: int) -> Any:
    x = load_activations(path)
    if not -x.ndim <= channel_axis < x.ndim:
        raise UsageError(f"--channel-axis must be an axis of shape {x.shape}, got {channel_axis}")
    return np.ascontiguousarray(np.moveaxis(x, channel_axis, 1))


def _shape(text: str) -> tuple[int, ...]:
    lengths = re.split(r"[\s,x]+", text.strip("()[], "))
    if len(lengths) < 2 or not all(length.isdecimal() and int(length) for length in lengths):
        raise argparse.ArgumentTypeError(
            f"must be two or more positive integers, as 32,64,56,56, got {text!r}"
        )
    shape = tuple(map(int, lengths))
    if prod(shape) > MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(
            f"must have at most {MOST_ELEMENTS} elements, got {text!r}"
        )
    return shape
