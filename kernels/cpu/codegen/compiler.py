"""From CPU kernel source to a function that runs without the GIL, through the disk cache."""

import pickle
import sys
from functools import cache as remember
from typing import Any

import numba
import numpy as np
from llvmlite.binding import parse_assembly
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ...dtypes import FLOATS
from ...formulas.intrinsics import acc_constants, fusion_constants
from ...jit import cache, toolchain
from ...jit.fork_lock import uninterrupted
from ...jit.signatures import argument_types
from ...jit.specialize import Specializer
from .llvm import INTRINSICS
from .variants import Variant

PROBE = "define i64 @f(i64 %a) {\n %b = mul i64 %a, 5\n ret i64 %b\n}"
OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": {"contract"}}
_HELPERS: dict[Any, dict[Any, Any]] = {}  # by Numba's settings


@remember
def compiled(variant: Variant) -> CompileResult:
    return uninterrupted(_compile, variant)


def _compile(variant: Variant) -> CompileResult:
    kernel, finalizer = variant.kernel, variant.finalizer
    dtype, name = FLOATS[variant.dtype], variant.name

    def jit(copy: Any, **options: Any) -> Any:
        copy.__qualname__ = f"{name}.{copy.__name__}"  # or variants' symbols could collide
        return numba.jit(copy, nopython=True, **OPTIONS, **options)

    def helper(copy: Any) -> Any:
        return jit(copy, forceinline=True, no_cpython_wrapper=True)

    bindings = acc_constants(dtype.acc) | fusion_constants(variant.fused) | INTRINSICS
    bindings |= {
        "partial_t": np.float64,
        "CODE": dtype.code,
        "KIND": variant.kind,
        "BY_COLUMN": kernel.by_column,
        "GROUPED": variant.grouped,
        "finalizer": finalizer,
    }
    shared = _HELPERS.setdefault(tuple(toolchain.for_cpu()), {})
    dispatcher = jit(Specializer(bindings, helper, shared).copy(kernel.source), nogil=True)
    dispatcher._cache = _DiskCache(name)
    signature = argument_types(kernel.source, finalizer)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature]


class _DiskCache(NullCache):  # type: ignore[misc]
    """Numba's own cache misses edits to helpers in other files, and trusts damaged entries."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = cache.read(self._path(context.codegen()))
        if stored is None:
            cache.announce_compilation("cpu")
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        cache.keep(self._path(result.codegen), dumps(result._reduce()))

    def _path(self, codegen: Any) -> Any:
        # Numba fixes its code generator's level at its first use, and only the output shows it.
        level = codegen._tm.emit_assembly(parse_assembly(PROBE))
        host = codegen.magic_tuple(), level, sys.version, np.__version__, __package__
        return cache.folder("cpu", (host, toolchain.for_cpu())) / f"{self._name}.bin"
