"""`nbnorm check --kernels`: times the user's own plain kernels beside ours."""

import argparse
import json
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from ... import kernels as tuned
from ...backends.plain import launch_shape
from ...kernels.errors import BackendError
from ...kernels.tensor.array import import_cupy
from ...testing.arrays.transfer import to_device
from ...testing.plain.findings import CHECKS, Fault
from ...testing.plain.formulas import SCALARS
from ...testing.plain.places import Gpu
from ...testing.plain.problem import KernelProblem, flattened, require_dtypes
from ...testing.plain.source import KernelFile, UnusableFile
from ..terminal import UsageError, progress_bar
from .report import shape_text
from .timing import device_time, floor_microseconds, rotations

SHAPES = (64, 16, 112, 112), (64, 1024, 14, 14)  # few filters, and many
CONTENDERS = "yours", "plain", "tuned"
LEGEND = "Device time, and in brackets the share of the bandwidth bound, which is that of a copy."

Arguments = dict[str, Any]  # a kernel's, by name


@dataclass
class Row:
    kernel: str
    shape: tuple[int, ...]
    dtype: str
    bound_us: float
    microseconds: dict[str, float] = field(default_factory=dict)  # by contender
    fault: str = ""


def check_file(options: argparse.Namespace) -> int:
    dtypes = options.dtype or ["float32"]
    try:
        require_dtypes(dtypes)
    except ValueError as error:
        raise UsageError(error) from error
    try:
        gpu = Gpu()
    except BackendError as error:
        advice = f"`nbnorm fuzz --kernels {options.kernels}` judges them without one"
        raise UsageError(f"timing kernels needs a GPU: {error}. {advice}") from error
    try:
        file, rows = KernelFile(options.kernels), []
        with progress_bar() as progress, warnings.catch_warnings(action="ignore"):
            runs = list(product(dtypes, options.shape or SHAPES, file.kernels))
            for dtype, shape, name in progress.track(runs, description=""):
                rows.append(_row(gpu, file, name, shape, dtype))
    except UnusableFile as error:
        raise UsageError(error) from error
    print(json.dumps([*map(asdict, rows)], indent=2) if options.json else table(rows))
    return int(any(row.fault for row in rows))


def _row(gpu: Gpu, file: KernelFile, name: str, shape: tuple[int, ...], dtype: str) -> Row:
    flat = flattened(shape)
    ours = KernelProblem(name, flat, *launch_shape(name.removesuffix("_kernel"), flat), dtype=dtype)
    yours, x = file.launched(ours), np.empty(shape, dtype)
    one_pass = floor_microseconds(x, on_host=False)["forward"] / 2
    row = Row(name, shape, dtype, ours.signature.passes * one_pass)
    contenders: dict[str, Callable[[Arguments], Callable[[], Any]]] = {
        "yours": partial(_launch, file.kernels[name], yours),
        "plain": partial(_launch, getattr(import_module(f"{tuned.__name__}.plain"), name), ours),
        "tuned": partial(_call, ours),
    }
    try:
        gpu.judge(file.kernels[name], yours)
    except Fault as fault:
        row.fault = f"{CHECKS[fault.check]}: {fault.detail}"
        if fault.check != "repeat":  # as with float atomics, which are worth timing
            del contenders["yours"]
    except Exception as error:  # the user's code can fail in any way, and may take the GPU with it
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        advice = f"`nbnorm fuzz --kernels {file.name}` says more"
        raise UsageError(f"{name} cannot be run ({cause}); {advice}") from error
    arguments = ours.arguments()
    copies = [
        arguments | {each: to_device(arguments[each]) for each in ours.signature.arrays}
        for _ in range(rotations(x, on_host=False))
    ]
    for contender, prepare in contenders.items():
        row.microseconds[contender] = device_time(tuple(map(prepare, copies)))
    return row


def _launch(kernel: Any, problem: KernelProblem, arguments: Arguments) -> Callable[[], Any]:
    """On CuPy's current stream, which is the one being captured."""
    cuda = import_module("numba.cuda")
    arrays = {n: cuda.as_cuda_array(arguments[n], sync=False) for n in problem.signature.arrays}

    def launch() -> None:
        stream = cuda.external_stream(import_cupy().cuda.get_current_stream().ptr)
        configured = kernel[problem.blocks, problem.threads, stream, problem.shared_bytes]
        configured(*(arguments | arrays).values())

    return launch


def _call(problem: KernelProblem, arguments: Arguments) -> Callable[[], Any]:
    signature = problem.signature
    options = {name: arguments[name] for name in SCALARS if name in arguments}
    options |= {} if signature.updates else {"out": arguments[signature.written]}
    arrays = (arguments[name] for name in signature.inputs)
    return partial(getattr(tuned, problem.function), *arrays, **options)


def table(rows: list[Row]) -> str:
    def line(first: str, *cells: str) -> str:
        return f"{first:<28}" + "".join(f"{cell:>18}" for cell in cells)

    lines, heading = list[str](), ""
    for row in rows:
        if heading != (heading := f"{row.dtype} {shape_text(row.shape)}"):
            lines += "", line(heading, *CONTENDERS)
        times = map(row.microseconds.get, CONTENDERS)
        cells = (f"{us:.1f} us ({row.bound_us / us:.0%})" if us else "wrong" for us in times)
        lines.append(line(row.kernel, *cells))
    faults = [f"{row.kernel} {row.fault}" for row in rows if row.fault]
    verdict = "FAIL: some are wrong." if faults else "PASS: each is within the tolerance."
    return "\n".join([verdict, *faults, *lines, "", LEGEND])
