"""Turns a function that writes instructions into a Numba intrinsic. `ptx` has them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.cuda import cgutils
from numba.cuda.extending import intrinsic

from ...dtypes import Dtype

Value = Any  # an llvmlite value
Type = Any  # a Numba type

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
REGISTER_CLASS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
VECTOR = types.UniTuple(types.uint32, 4)


class Target(NamedTuple):
    dtype: Dtype
    width: int
    arch: int


class Emitter:
    """Writes the instructions of one call of an intrinsic."""

    def __init__(self, target: Target, context: Any, builder: Any, signature: Any) -> None:
        self.dtype, self.width, self.arch = target
        self.context, self.builder = context, builder
        self.types: Sequence[Type] = signature.args
        self.result: Type = signature.return_type

    def ptx(self, text: str, results: Sequence[Any], *operands: Value, pure: bool = False) -> Any:
        """Inline PTX whose $0, $1, ... are the results and then the operands."""
        rules = [f"={REGISTER_CLASS[kind]}" for kind in results]
        rules += [REGISTER_CLASS[operand.type] for operand in operands]
        rules += [] if pure else ["~{memory}"]
        several = ir.LiteralStructType(results) if results else ir.VoidType()
        kind = results[0] if len(results) == 1 else several
        function = ir.FunctionType(kind, [operand.type for operand in operands])
        value = self.builder.asm(function, text, ",".join(rules), operands, not pure)
        if len(results) == 1:
            return [value]
        return [self.builder.extract_value(value, i) for i in range(len(results))]

    def cast(self, position: int, value: Value, to: Type) -> Value:
        return self.context.cast(self.builder, value, self.types[position], to)

    def narrowed(self, *arguments: Value) -> list[Value]:
        return [self.cast(position, value, types.int32) for position, value in enumerate(arguments)]

    def tuple(self, kind: Type, values: Sequence[Value]) -> Value:
        return self.context.make_tuple(self.builder, kind, values)

    def entry(self, address: Value, index: Value, size: int) -> Value:
        """The address of an entry of `size` bytes, from an intrinsic's first two arguments."""
        offset = self.builder.mul(self.cast(1, index, types.int64), I64(size))
        return self.builder.add(address, offset)

    def vector(self, words: Sequence[Value]) -> Value:
        return self.tuple(VECTOR, [*words, *[I32(0)] * (4 - len(words))])

    def vector_words(self, vector: Value) -> list[Value]:
        return cgutils.unpack_tuple(self.builder, vector, 4)[: -(-self.vector_bytes // 4)]

    @property
    def vector_bytes(self) -> int:
        return self.width * self.dtype.itemsize


def as_intrinsic(
    target: Target, emit: Callable[..., Any], typer: Callable[..., Type], literal: int | None
) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        value = emit(Emitter(target, context, builder, signature), *values)
        return context.get_dummy_value() if value is None else value

    def define(_: Any, *kinds: Type) -> Any:
        if literal is not None and not isinstance(kinds[literal], types.IntegerLiteral):
            return None
        return typer(target, *kinds)(*kinds), lower

    define.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    define.__name__ = emit.__name__
    return intrinsic(define)
