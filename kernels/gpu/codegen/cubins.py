"""A variant's machine code: from the disk cache, or else from the compiler."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...jit import cache, toolchain
from ...jit.fork_lock import uninterrupted
from ...tensor.array import INSTALL_CUPY
from ..kernel import Variant

OLDEST_ARCH = 75


def cubin(variant: Variant, arch: int) -> bytes:
    return uninterrupted(_cubin, variant, arch)


def not_cached(variants: list[Variant], arch: int) -> list[Variant]:
    place = uninterrupted(folder, arch)
    return [variant for variant in variants if cache.read(place / _file(variant)) is None]


def folder(arch: int) -> Path:
    with _loading_the_compiler():
        return cache.folder(f"sm_{arch}", toolchain.for_gpu())


def load_compiler() -> Any:
    """The module `compiler`, ready for use. This imports Numba."""
    return uninterrupted(_load_compiler)


def simulating() -> bool:
    """Is `numba.cuda` Numba's simulator? Numba is asked only if it has been imported."""
    if "numba" in sys.modules:
        return bool(import_module("numba").config.ENABLE_CUDASIM)
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def _load_compiler() -> Any:
    if simulating():
        raise BackendError("the tuned kernels must be compiled; unset NUMBA_ENABLE_CUDASIM")
    with _loading_the_compiler():
        compiler = import_module(f"{__package__}.compiler")
        compiler.load_numba()
    return compiler


def _cubin(variant: Variant, arch: int) -> bytes:
    code = cache.read(folder(arch) / _file(variant))
    if code is None:
        cache.announce_compilation(f"sm_{arch}")
        code = _compile(variant, arch)
        # The compiler that is now loaded has the last word on the folder.
        cache.keep(folder(arch) / _file(variant), code)
    return code


def _file(variant: Variant) -> str:
    return f"{variant.name}.bin"


def _compile(variant: Variant, arch: int) -> bytes:
    compiler = load_compiler()
    try:
        return compiler.compile_variant(variant, arch, report=False).cubin
    except Exception as error:
        raise BackendError(
            f"{variant.name} does not compile for sm_{arch}: {error}; if CUDA's compiler libraries "
            f"are missing or too old for this card, {INSTALL_CUPY}"
        ) from error


@contextmanager
def _loading_the_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # packages that do not match fail in many ways
        raise BackendError(
            "numba-cuda cannot be imported, or lacks NVVM or nvJitLink "
            f"({type(error).__name__}: {error}); {INSTALL_CUPY}"
        ) from error
