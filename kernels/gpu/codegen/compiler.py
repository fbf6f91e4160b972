"""From a variant to a cubin, with or without a GPU. Only a cache miss imports this, and Numba."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.descriptor import cuda_target

from ...dtypes import FLOATS
from ...jit import toolchain
from ...jit.signatures import argument_types
from ...jit.specialize import Specializer
from ..kernel import Variant
from .emitter import Target
from .ptx import build_intrinsics

_HELPERS: dict[Any, dict[Any, Any]] = {}  # by architecture and Numba's settings


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    report: str  # the assembler's: registers, shared memory, spills


def compile_variant(variant: Variant, arch: int, report: bool = True) -> Compiled:
    """The kernel in the cubin is called `variant.name`. CUDA 12.8 also prints the report."""
    return assemble(to_ptx(variant, arch), variant.registers, arch, report)


def assemble(ptx: str, registers: int, arch: int, report: bool) -> Compiled:
    options = LinkerOptions(
        arch=f"sm_{arch}", max_register_count=registers, verbose=report, no_cache=True
    )
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    cubin = bytes(linker.link("cubin").code)
    return Compiled(ptx, cubin, linker.get_info_log())


def to_ptx(variant: Variant, arch: int) -> str:
    capability = divmod(arch, 10)
    constants = variant.constants()
    with global_compiler_lock, compiling_for(capability):
        load_numba()
        intrinsics = build_intrinsics(Target(FLOATS[variant.dtype], variant.width, arch))
        bindings = {**constants, **intrinsics, "cuda": cuda}
        shared = _HELPERS.setdefault((arch, *toolchain.for_cpu()), {})
        kernel = Specializer(bindings, device_function, shared).copy(variant.kernel.source)
        signature = argument_types(variant.kernel.source, variant.finalizer)
        ptx: str = cuda.compile(
            kernel, signature, device=False, abi="numba", cc=capability, output="ptx"
        )[0]
    if capability[0] == 12 and "cp.async" in ptx:
        # For these cards, nvJitLink 12.8 and 12.9 segfault on the two together. A prefetch is only
        # a hint.
        ptx = re.sub(r"prefetch\.global.*;", "", ptx)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(mangled, variant.name)


def device_function(function: Any) -> Any:
    return cuda.jit(function, device=True, forceinline=True)


@contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Device functions ask the current GPU what to compile for, and there may be none."""
    ask = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = ask


@cache
def load_numba() -> None:
    """numba-cuda refers to np.row_stack while it loads, and NumPy 2.5 has removed that."""
    missing = not hasattr(np, "row_stack")
    if missing:
        vars(np)["row_stack"] = np.vstack
    try:
        cuda_target.target_context.refresh()
    finally:
        if missing:
            del vars(np)["row_stack"]
