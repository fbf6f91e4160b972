"""Gives every kernel the same C signature, `entry(first, last, arguments)`, for the workers."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from struct import Struct
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock

I64 = ir.IntType(64)


class Entry:
    """It loads the kernel's other arguments from memory, where `pack` puts them."""

    def __init__(self, kernel: CompileResult) -> None:
        fields = _flatten(kernel.signature.args[2:], types.BaseTuple)
        self._struct = Struct("".join("d" if kind == types.float64 else "q" for kind in fields))
        with global_compiler_lock:
            self._library = kernel.target_context.codegen().create_library("entry")
            name = f"entry.{id(self._library)}"
            self._library.add_ir_module(_module(kernel, name))
            self.address: int = self._library.get_pointer_to_function(name)

    def pack(self, arguments: tuple[Any, ...]) -> array[int]:
        return array("q", self._struct.pack(*_flatten(arguments, tuple)))


def _flatten(values: Iterable[Any], nested: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, nested):
            yield from _flatten(value, nested)
        else:
            yield value


def _module(kernel: CompileResult, name: str) -> Any:
    context, kinds = kernel.target_context, kernel.signature.args
    module = context.create_module(name)
    packed = ir.LiteralStructType([context.get_value_type(kind) for kind in kinds[2:]])
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [I64, I64, packed.as_pointer()]), name
    )
    b = ir.IRBuilder(function.append_basic_block())
    first, last, pointer = function.args
    loaded = b.load(pointer)
    values = [first, last, *(b.extract_value(loaded, i) for i in range(len(packed)))]
    address = kernel.library.get_pointer_to_function(kernel.fndesc.llvm_func_name)
    callee_type = context.call_conv.get_function_type(types.none, kinds)
    callee = b.inttoptr(I64(address), callee_type.as_pointer())
    context.call_conv.call_function(b, callee, types.none, kinds, values)
    b.ret_void()
    return module
