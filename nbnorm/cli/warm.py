"""Compile kernels into the cache ahead of time. Needs no GPU."""

import argparse
import logging
import multiprocessing
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from ..kernels.cpu.codegen.variants import all_variants as cpu_variants
from ..kernels.cpu.threads.pool import thread_count
from ..kernels.dispatch import cpu_passes
from ..kernels.dtypes import FLOATS
from ..kernels.errors import BackendError
from ..kernels.gpu.codegen.cubins import OLDEST_ARCH, cubin, not_cached
from ..kernels.gpu.codegen.variants import all_variants
from ..kernels.jit.cache import CacheWarning, cache_root
from ..protocol import current_arch, require_gpu
from .terminal import UsageError, children_ignore_ctrl_c, progress_bar

CPU = 0  # in place of a GPU's architecture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=_arch,
        action="append",
        help="as sm_90, or cpu for this processor; may be repeated (default: this GPU's)",
    )
    parser.add_argument(
        "--dtype", choices=FLOATS, action="append", help="may be repeated (default: all)"
    )
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")


def run(options: argparse.Namespace) -> int:
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, got {options.jobs}")
    dtypes = [FLOATS[name] for name in options.dtype or FLOATS]
    archs = set(options.arch or [_present_arch()])
    gpus, variants = archs - {CPU}, all_variants(dtypes)
    wanted = len(gpus) * len(variants)
    absent = [partial(cubin, each, arch) for arch in gpus for each in not_cached(variants, arch)]
    on_cpu = (
        [partial(_compile_for_cpu, each) for each in cpu_variants(dtypes)] if CPU in archs else []
    )
    if absent or on_cpu:
        _compile([*absent, *on_cpu], options.jobs or thread_count())
    if wanted:
        print(f"{len(absent)} kernels compiled, {wanted - len(absent)} already in {cache_root()}")
    if on_cpu:
        print(f"{len(on_cpu)} kernels for this CPU are in {cache_root()}")
    return 0


def _compile(entries: list[Callable[[], object]], jobs: int) -> None:
    # A forked child could not use CUDA's libraries if this process has touched them.
    pool = ProcessPoolExecutor(min(jobs, len(entries)), multiprocessing.get_context("spawn"))
    try:
        with progress_bar() as progress:
            with children_ignore_ctrl_c():
                futures = [pool.submit(_strictly, entry) for entry in entries]
            for future in progress.track(
                as_completed(futures), len(futures), description="compiling"
            ):
                future.result()
    except (CacheWarning, BrokenProcessPool) as error:
        raise UsageError(error) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _compile_for_cpu(variant: Any) -> None:
    cpu_passes()  # it imports Numba, or says why it cannot
    from ..kernels.cpu.codegen.compiler import compiled

    compiled(variant)


def _strictly(entry: Callable[[], object]) -> None:
    """Here, a cache that cannot be written is an error, and a compilation is no news."""
    logging.getLogger("nbnorm").setLevel(logging.ERROR)
    warnings.simplefilter("error", CacheWarning)
    entry()


def _arch(text: str) -> int:
    if text == "cpu":
        return CPU
    match = re.fullmatch(r"(?:sm_?)?(\d{2,3})", text)
    if not match or int(match[1]) < OLDEST_ARCH:
        raise argparse.ArgumentTypeError(f"must be sm_{OLDEST_ARCH} or later, as sm_90, got {text}")
    return int(match[1])


def _present_arch() -> int:
    try:
        require_gpu()
    except BackendError as error:
        raise UsageError("there is no GPU to ask, so name the target, as --arch sm_90") from error
    return current_arch()
