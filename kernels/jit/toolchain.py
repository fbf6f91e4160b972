"""What, beside the source, decides a kernel's machine code: the compilers and their settings.

Nothing here imports Numba. Where it has been imported, it is asked instead of the disk.
"""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

# Any other setting counts, so one that a later Numba adds can only cost a compilation.
NO_EFFECT_ON_CODE = (
    "CACHE_",
    "COLOR_SCHEME",
    "CUDA_ARRAY_INTERFACE_SYNC",
    "CUDA_DEFAULT_PTX_CC",  # numba-cuda assigns it, and we always name the architecture
    "CUDA_LOG_",
    "CUDA_LOW_OCCUPANCY_WARNINGS",
    "CUDA_WARN_",
    "DEFAULT_NUM_THREADS",
    "DISABLE_PERFORMANCE_WARNINGS",
    "NUM_THREADS",
    "THREADING_LAYER",
)
SAMPLE_BYTES = 1 << 16


def for_cpu() -> list[Any]:
    return [_version("numba"), _version("llvmlite"), *sorted({_first_settings(), _settings()})]


def for_gpu() -> list[Any]:
    """The same on any machine with the same packages, wherever they lie."""
    libraries = _library("nvvm"), _library("nvJitLink")
    return [_version("numba_cuda"), _version("cuda.core"), *libraries, *for_cpu()]


def _version(module: str) -> str:
    return getattr(sys.modules.get(module), "__version__", None) or _installed(module)


def _installed(module: str) -> str:
    from importlib import metadata  # slow to import

    return metadata.version(module.replace(".", "-"))


@cache
def _library(name: str) -> tuple[int, str]:
    """The file that the compiler will load, be it a wheel's or a system toolkit's.

    Their version calls leave out the patch level, and hashing 150 MB would slow every start. Any
    rebuild shows in the size, or in the headers and tables at the two ends.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with open(load_nvidia_dynamic_lib(name).abs_path, "rb") as file:
        head = file.read(SAMPLE_BYTES)
        file.seek(-len(head), os.SEEK_END)
        digest = hashlib.sha256(head + file.read()).hexdigest()
        return file.tell(), digest


@cache
def _first_settings() -> str:
    """Numba reads some settings once, so they outlast a later change."""
    return _settings()


def _settings() -> str:
    prefixes = "NUMBA_", "LLVMLITE_"
    settings = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    with suppress(OSError):
        settings["file"] = Path(".numba_config.yaml").read_bytes().hex()
    if "numba" in sys.modules:
        settings |= _assigned_settings()
    return repr(sorted(item for item in settings.items() if _affects_code(item[0])))


def _assigned_settings() -> dict[str, str]:
    """Where `numba.config` is not what a new process would read from the environment."""
    config: Any = import_module("numba.core.config")
    fresh = module_from_spec(config.__spec__)
    config.__spec__.loader.exec_module(fresh)
    now = {name: repr(getattr(config, name)) for name in vars(fresh) if name.isupper()}
    return {name: value for name, value in now.items() if value != repr(getattr(fresh, name))}


def _affects_code(setting: str) -> bool:
    return not setting.lstrip("_").removeprefix("NUMBA_").startswith(NO_EFFECT_ON_CODE)
