"""Print versions, devices, back ends and the kernel cache's place."""

import argparse
import json
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from .. import __version__
from ..backends import BY_NAME
from ..kernels.cpu.threads.pool import thread_count
from ..kernels.errors import BackendError
from ..kernels.gpu.codegen.cubins import OLDEST_ARCH
from ..kernels.jit.cache import cache_root
from ..kernels.tensor.array import import_cupy
from ..protocol import require_gpu

PACKAGES = (
    *("numpy", "numba", "llvmlite", "numba-cuda", "cuda-core", "cuda-bindings"),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "torch"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    facts = gather()
    if options.json:
        print(json.dumps(facts, indent=2))
        return 0
    lines = [*facts["versions"].items(), *(("device", device) for device in facts["devices"])]
    lines += [(f"{name} back end", facts["missing"].get(name, "ready")) for name in BY_NAME]
    for label, value in [*lines, ("kernel cache", facts["cache"])]:
        print(f"{label:<16}{value}")
    return 0


def gather() -> dict[str, Any]:
    missing = missing_backends()
    versions = {"nbnorm": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    for name, backend in BY_NAME.items():
        if name not in missing:
            versions |= backend.versions()
    devices = [f"CPU: {platform.machine()}, {thread_count()} threads", *_gpus()]
    return {
        "versions": versions,
        "devices": devices,
        "missing": missing,
        "cache": str(cache_root()),
    }


def _gpus() -> Iterator[str]:
    try:
        require_gpu()
    except BackendError:
        return  # the cuda back end's entry says why
    runtime = import_cupy().cuda.runtime
    for index in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(index)
        arch = 10 * card["major"] + card["minor"]
        age = " (too old)" if arch < OLDEST_ARCH else ""
        yield (
            f"GPU {index}: {card['name'].decode()}, sm_{arch}{age}, "
            f"{card['multiProcessorCount']} SMs, {card['totalGlobalMem'] / 2**30:.0f} GiB"
        )


def missing_backends() -> dict[str, str]:
    """For each back end that cannot run here, why not and how to get it."""
    missing = {}
    for name, backend in BY_NAME.items():
        try:
            backend.require()
        except BackendError as error:
            missing[name] = str(error)
    return missing
