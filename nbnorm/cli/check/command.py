"""Run forward and backward on every back end found, and report errors and times."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from pathlib import Path
from typing import Any

import numpy as np

from ...backends import BY_NAME, Backend
from ...backends.darknet import DarknetBackend
from ...cudnn.batch_norm.backend import MODES, CudnnBackend
from ...kernels import convolution
from ...kernels.dtypes import FLOATS
from ...kernels.errors import BackendError
from ...protocol import NEEDS
from ...testing.arrays.transfer import LAYOUTS
from ...testing.generate.scope import NORMS
from ...testing.oracle.cases import Case, Results
from ...testing.problem import Problem
from .. import networks
from ..arguments import add_target, at_least, refuse_beside, refuse_without_a_target, shape
from ..info import gather
from ..terminal import UsageError, progress_bar
from .grading import grade
from .inputs import load_activations, refuse_nothing_to_judge, refuse_overflow
from .report import Row, passed, print_json, print_summary, shape_text
from .timing import microseconds
from .user_functions import UserFunctions

LAYOUT_ALIASES = {"channels_first": "nchw", "channels_last": "nhwc"}
STEPS = DarknetBackend(on_host=True).name
# Batches for ResNet-50 and YOLO: the float64 reference on the host sets how long a check takes.
BATCHES_WITH_GPU, BATCHES_WITHOUT = (16, 2), (4, 1)
NOT_FOR_KERNELS = [
    *("forward", "backward", "device", "arrays", "tolerance"),
    *("input", "norm", "num_groups", "layout", "backend", "depthwise"),
]
# For --depthwise: layers of mobile networks, and the activation for each filter size and stride.
DEPTHWISE_SHAPES = [(16, 144, 56, 56), (16, 240, 28, 28), (16, 672, 14, 14), (16, 1152, 7, 7)]
CONVOLUTIONS = {(3, 1): "relu6", (3, 2): "relu6", (5, 1): "silu", (5, 2): "silu"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--kernels", metavar="FILE.py", help="time your own plain kernels instead, on a GPU"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--shape",
        type=shape,
        action="append",
        help="as 32,64,56,56, channels second; may be repeated (default: ResNet-50's and YOLO's)",
    )
    source.add_argument("--input", type=Path, metavar="x.npy", help="your own activations")
    parser.add_argument(
        "--channel-axis", type=int, default=1, help="the axis of --input that holds the channels"
    )
    parser.add_argument("--norm", choices=NORMS, default="batch", help="(default: batch)")
    parser.add_argument(
        "--num-groups", type=at_least(1), help="(default: 32, or its gcd with the channels)"
    )
    parser.add_argument(
        "--depthwise", action="store_true", help="batch norm inside a depthwise convolution"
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
        help="the order in memory (default: both, or nchw for your functions)",
    )
    parser.add_argument(
        "--backend",
        choices=[*BY_NAME, STEPS],
        action="append",
        help="only this one, which must be present; may be repeated (default: all found)",
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also print a row for each run"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    if options.kernels is not None:
        from .kernels import check_file  # it imports greenlet

        refuse_beside(options, "--kernels", NOT_FOR_KERNELS)
        return check_file(options)
    if options.depthwise:
        refuse_beside(options, "--depthwise", ["forward", "norm", "layout"])
    facts, norm = gather(), "depthwise" if options.depthwise else options.norm
    if norm != "batch":
        others = [name for name, backend in BY_NAME.items() if not backend.takes(norm)]
        facts["missing"] |= dict.fromkeys([*others, STEPS], NEEDS[norm])
    with_gpu = "cuda" not in facts["missing"]
    backends = _backends(options.backend, facts["missing"])
    given = None if options.input is None else _given(options.input, options.channel_axis)
    shapes = _shapes(options, with_gpu) if given is None else [given.shape]
    dtypes = options.dtype or ["float32" if given is None else given.dtype.name]
    for dtype in () if given is None else dtypes:
        refuse_overflow(options.input, given, dtype)
    layouts = list(dict.fromkeys(options.layout or (["nchw"] if options.forward else LAYOUTS)))
    if options.depthwise:
        _refuse_what_no_convolution_follows(shapes, dtypes, backends)
        layouts = ["nhwc"]
    groups = {each: _groups(each, options) for each in shapes}
    if given is not None:
        refuse_nothing_to_judge(options.input, given, groups[given.shape])
    if not options.forward:
        refuse_without_a_target(options, ["backward", "device", "arrays", "tolerance"])
    user_functions = UserFunctions(options, dtypes) if options.forward else None

    rows: list[Row] = []
    with progress_bar() as progress:
        runs = len(dtypes) * len(shapes) * len(layouts) * (len(backends) + bool(user_functions))
        task = progress.add_task("", total=runs * (len(CONVOLUTIONS) if options.depthwise else 1))
        for dtype, each in product(dtypes, shapes):
            progress.update(task, description=f"{dtype} {shape_text(each)}")
            x = _activations(each) if given is None else given
            x = x.astype(FLOATS[dtype].numpy, copy=False)
            for case in _cases(x, groups[each], options.depthwise):
                for row in _rows(case, layouts, backends, user_functions):
                    rows.append(row)
                    progress.advance(task)
    if options.json:
        print_json(rows, facts)
    else:
        print_summary(rows, facts, options.verbose)
    return int(not passed(rows))


def _backends(names: list[str] | None, missing: dict[str, str]) -> list[Backend]:
    if absent := [f"{name} is missing: {missing[name]}" for name in names or () if name in missing]:
        raise BackendError("\n".join(absent))
    every = *BY_NAME.values(), DarknetBackend(on_host="cuda" in missing)
    found = [backend for backend in every if backend.name not in missing]
    return [backend for backend in found if not names or backend.name in names]


def _refuse_what_no_convolution_follows(
    shapes: list[tuple[int, ...]], dtypes: list[str], backends: list[Backend]
) -> None:
    if wrong := [each for each in shapes if len(each) != 4]:
        raise UsageError(f"--depthwise needs four axes, got shape {wrong[0]}")
    if set(dtypes) - set(convolution.DTYPES):
        raise UsageError(f"--depthwise takes {', '.join(convolution.DTYPES)}, got {dtypes}")
    if not backends:
        raise BackendError(NEEDS["depthwise"])


def _cases(x: Any, groups: int | None, depthwise: bool) -> Iterator[Case]:
    if depthwise:
        yield from (Case.around(x, depthwise=k, activation=a) for k, a in CONVOLUTIONS.items())
    else:
        yield Case.around(x, num_groups=groups)


def _rows(
    case: Case,
    layouts: list[str],
    backends: list[Backend],
    user_functions: UserFunctions | None = None,
) -> Iterator[Row]:
    for layout in layouts:
        laid_out = replace(case, x=LAYOUTS[layout](case.x), dy=LAYOUTS[layout](case.dy))
        rows = [_row(case, laid_out, layout, backend) for backend in backends]
        rows += [user_functions.row(laid_out, layout)] if user_functions else []
        rival = next((row for row in rows if row.backend == "cudnn" and row.microseconds), None)
        for row in rows:
            if rival and row.microseconds:
                row.speedup_over_cudnn = rival.microseconds_like(row) / row.microseconds
            yield row


def _row(case: Case, laid_out: Case, layout: str, backend: Backend) -> Row:
    """The reference reads `case`, which has the same values with each channel's side by side."""
    row = Row(case.x.shape, case.x.dtype.name, layout, backend.name)
    if case.filters is not None:
        row.convolution = "{0}x{0}/{1}".format(case.filters.shape[-1], case.stride)
    try:
        if isinstance(backend, CudnnBackend):
            results = _in_fastest_modes(laid_out, row)
        else:
            row.forward_us, row.backward_us = microseconds(laid_out, backend)
            results = laid_out.run(backend, backend.on_host)
    except BackendError as error:
        if not backend.peer:
            raise
        row.status, row.reason = "refused", str(error)
        return row
    row.take(grade(case, results), "inexact" if backend.peer else "wrong")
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
    return list(options.shape or (DEPTHWISE_SHAPES if options.depthwise else default))


def _groups(shape: tuple[int, ...], options: argparse.Namespace) -> int | None:
    """In a sample. It refuses a shape that the norm cannot train on."""
    if options.num_groups and options.norm != "group":
        raise UsageError(f"--num-groups goes with --norm group, got --norm {options.norm}")
    problem = Problem(shape, norm=options.norm, num_groups=options.num_groups or gcd(32, shape[1]))
    if problem.lacks:
        groups = f" and --num-groups {problem.num_groups}" if options.norm == "group" else ""
        raise UsageError(f"training needs {problem.lacks}, got shape {shape}{groups}")
    return problem.groups_in_a_sample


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
