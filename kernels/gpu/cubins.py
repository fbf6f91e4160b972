"""A variant's machine code: from the disk cache, or else from the compiler."""

from __future__ import annotations

from pathlib import Path

from .. import cache
from ..arrays import INSTALL_CUPY
from ..errors import BackendError
from ..forks import FORKS_WAIT
from .variants import Variant

OLDEST_ARCH = 75


def cubin(variant: Variant, arch: int) -> bytes:
    path = _path(variant, arch)
    code = cache.read(path)
    if code is None:
        code = _compile(variant, arch)
        cache.keep(path, code)
    return code


def is_cached(variant: Variant, arch: int) -> bool:
    return cache.read(_path(variant, arch)) is not None


def add_to_cache(variant: Variant, arch: int) -> None:
    """Raises OSError if the cache cannot be written."""
    cache.write(_path(variant, arch), _compile(variant, arch))


def _path(variant: Variant, arch: int) -> Path:
    return cache.folder(f"sm_{arch}") / f"{variant.name}.bin"


def _compile(variant: Variant, arch: int) -> bytes:
    try:
        with FORKS_WAIT:
            from .compiler import compile_variant

            return compile_variant(variant, arch).cubin
    except ImportError as error:
        raise BackendError(f"numba-cuda cannot be imported ({error}); {INSTALL_CUPY}") from error
    except Exception as error:
        raise BackendError(
            f"{variant.name} does not compile for sm_{arch}: {error}; if CUDA's compiler libraries "
            f"are missing or too old for this card, {INSTALL_CUPY}"
        ) from error
