"""From CPU kernel source to a function that runs without the GIL, through the disk cache."""

from __future__ import annotations

import pickle
import sys
from functools import cache as remember
from importlib import import_module
from typing import Any

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from .. import cache, toolchain
from ..activations import IDENTITY
from ..dtypes import Dtype
from ..forks import uninterrupted
from ..signatures import argument_types
from ..steps import STEPS
from ..target import Fused, fusion_constants, real_constants
from ..template import Specializer
from .primitives import PRIMITIVES

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": {"contract"}}


@remember
def compiled(
    kernel: str, dtype: Dtype, step_name: str = "", fused: Fused = "plain", kind: int = IDENTITY
) -> CompileResult:
    """`kernel` is module.function; a per-channel one runs the step called `step_name`."""
    return uninterrupted(_compile, kernel, dtype, step_name, fused, kind)


def _compile(kernel: str, dtype: Dtype, step_name: str, fused: Fused, kind: int) -> CompileResult:
    module, function = kernel.split(".")
    source = getattr(import_module(f"{__package__}.{module}"), function)
    step = STEPS.get(step_name)
    name = "_".join(filter(None, (module, function, step_name, dtype.name, fused, str(kind))))

    def jit(copy: Any, **options: Any) -> Any:
        copy.__qualname__ = f"{name}.{copy.__name__}"  # or variants' symbols could collide
        return numba.jit(copy, nopython=True, **OPTIONS, **options)

    def helper(copy: Any) -> Any:
        return jit(copy, forceinline=True, no_cpython_wrapper=True)

    fillings = real_constants(dtype.real) | fusion_constants(fused) | PRIMITIVES
    fillings |= {
        "CODE": dtype.code,
        "KIND": kind,
        "BY_COLUMN": module == "interleaved",
        "step": step,
    }
    dispatcher = jit(Specializer(fillings, helper).copy(source), nogil=True)
    dispatcher._cache = _DiskCache(name)
    signature = argument_types(source, step)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature]


class _DiskCache(NullCache):  # type: ignore[misc]
    """Numba's own cache misses edits to helpers in other files, and trusts damaged entries."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = cache.read(self._path(context.codegen()))
        if stored is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        cache.keep(self._path(result.codegen), dumps(result._reduce()))

    def _path(self, codegen: Any) -> Any:
        host = codegen.magic_tuple(), sys.version, np.__version__, __package__
        return cache.folder("cpu", (host, toolchain.for_cpu())) / f"{self._name}.bin"
