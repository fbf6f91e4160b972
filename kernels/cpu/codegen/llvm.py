"""The declarations in both `intrinsics` modules as Numba intrinsics for the CPU."""

import math
from collections.abc import Callable
from inspect import isfunction
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...dtypes import BFLOAT16, DTYPE_OF_CODE, FLOAT16, FLOAT32, FLOAT64, INT64

Value = Any  # an llvmlite value
Builder = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
AS_STORED = {FLOAT32: types.float32, FLOAT64: types.float64, INT64: types.int64}

# LLVM's `half` becomes a library call on processors without F16C, and Numba does not link that
# library. These conversions are integer arithmetic, which vectorises anywhere.

REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16
FLOAT16_LEAST_NORMAL = 113 << 23  # 2**-14, as float32's bits
FLOAT16_TOO_LARGE = 143 << 23  # 2**16
INFINITY = 0x7F800000


def _widen_float16(b: Builder, half: Value) -> Value:
    bits = b.zext(half, I32)
    magnitude, sign = b.and_(bits, I32(0x7FFF)), b.shl(b.and_(bits, I32(0x8000)), I32(16))
    special = b.icmp_signed(">=", magnitude, I32(0x7C00))
    normal = b.add(b.shl(magnitude, I32(13)), b.select(special, I32(2 * REBIAS), I32(REBIAS)))
    subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, F32), F32(2.0**-24)), I32)
    chosen = b.select(b.icmp_signed("<", magnitude, I32(0x400)), subnormal, normal)
    return b.bitcast(b.or_(chosen, sign), F32)


def _round_to_float16(b: Builder, value: Value) -> Value:
    bits = b.bitcast(value, I32)
    magnitude, sign = b.and_(bits, I32(0x7FFFFFFF)), b.and_(b.lshr(bits, I32(16)), I32(0x8000))
    normal = _shift_to_even(b, b.sub(magnitude, I32(REBIAS)), 13)
    # Beside 0.5, float32's last place is float16's subnormal step: the addition does the rounding.
    beside_half = b.bitcast(b.fadd(b.bitcast(magnitude, F32), F32(0.5)), I32)
    subnormal = b.and_(beside_half, I32(0x7FF))
    special = b.select(b.icmp_signed(">", magnitude, I32(INFINITY)), I32(0x7E00), I32(0x7C00))
    chosen = b.select(b.icmp_signed("<", magnitude, I32(FLOAT16_LEAST_NORMAL)), subnormal, normal)
    chosen = b.select(b.icmp_signed(">=", magnitude, I32(FLOAT16_TOO_LARGE)), special, chosen)
    return b.trunc(b.or_(chosen, sign), I16)


def _widen_bfloat16(b: Builder, half: Value) -> Value:
    return b.bitcast(b.shl(b.zext(half, I32), I32(16)), F32)


def _round_to_bfloat16(b: Builder, value: Value) -> Value:
    rounded = _shift_to_even(b, b.bitcast(value, I32), 16)
    return b.trunc(b.select(b.fcmp_unordered("uno", value, value), I32(0x7FC0), rounded), I16)


def _shift_to_even(b: Builder, bits: Value, places: int) -> Value:
    odd = b.and_(b.lshr(bits, I32(places)), I32(1))
    return b.lshr(b.add(b.add(bits, odd), I32((1 << (places - 1)) - 1)), I32(places))


class Half(NamedTuple):
    """A 16-bit float's conversions from and to float32."""

    widen: Callable[[Builder, Value], Value]
    round: Callable[[Builder, Value], Value]


HALVES = {
    FLOAT16: Half(_widen_float16, _round_to_float16),
    BFLOAT16: Half(_widen_bfloat16, _round_to_bfloat16),
}


def _computed_as(code: int) -> tuple[Any, Half | None]:
    """The type in which a dtype is loaded and stored, and its conversions if it needs any."""
    dtype = DTYPE_OF_CODE[code]
    return (AS_STORED[dtype], None) if dtype in AS_STORED else (types.float32, HALVES[dtype])


def _pointer(b: Builder, arguments: Any, kind: Any) -> Value:
    address, index = arguments[:2]
    return b.gep(b.inttoptr(address, kind.as_pointer()), [index], inbounds=True)


def load_scalar(_: Any, address: Any, index: Any, code: Any) -> Any:
    return _load(code)


def store_scalar(_: Any, address: Any, index: Any, code: Any, value: Any) -> Any:
    return _store(code)


def load_input(_: Any, address: Any, index: Any, code: Any) -> Any:
    return _load(code, "input")


def store_output(_: Any, address: Any, index: Any, code: Any, value: Any) -> Any:
    return _store(code, "output")


def load_stacked(_: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        value = b.load(b.gep(values[0], [values[1]], inbounds=True))
        _mark(b.module, value, "input")
        return value

    return array.dtype(array, types.int64), lower


def _load(code: Any, role: str = "") -> Any:
    if not isinstance(code, types.IntegerLiteral):
        return None
    result, half = _computed_as(code.literal_value)

    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        stored = b.load(_pointer(b, values, I16 if half else context.get_value_type(result)))
        _mark(b.module, stored, role)
        return half.widen(b, stored) if half else stored

    return result(types.int64, types.int64, code), lower


def _store(code: Any, role: str = "") -> Any:
    if not isinstance(code, types.IntegerLiteral):
        return None
    computed, half = _computed_as(code.literal_value)

    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        stored = half.round(b, values[3]) if half else values[3]
        _mark(b.module, b.store(stored, _pointer(b, values, stored.type)), role)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, code, computed), lower


def _mark(module: Any, access: Value, role: str) -> None:
    """LLVM takes accesses in different roles to be independent, and checks nothing at run time."""
    if role:
        kind = module.add_metadata([role, module.add_metadata(["tensor"]), I64(0)])
        access.set_metadata("tbaa", module.add_metadata([kind, kind, I64(0)]))


def load_record(_: Any, address: Any, index: Any, like: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        return b.load(_pointer(b, values, values[2].type))

    return like(types.int64, types.int64, like), lower


def store_record(_: Any, address: Any, index: Any, record: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        b.store(values[2], _pointer(b, values, values[2].type))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, record), lower


def stack_array(_: Any, length: Any, like: Any) -> Any:
    if not isinstance(length, types.IntegerLiteral):
        return None

    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        with b.goto_entry_block():
            array = b.alloca(values[1].type, length.literal_value)
        array.align = 64
        return array

    return types.CPointer(like)(length, like), lower


def add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    return total(total, total), lambda _, b, __, values: b.fadd(
        *values, flags=["reassoc", "contract"]
    )


def fast_div(_: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, __, values: builder.fdiv(*values)


def rsqrt(_: Any, a: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        return b.fdiv(values[0].type(1), _call(b, "sqrt", values[0]))

    return a(a), lower


def store_bits(_: Any, address: Any, value: Any, which: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        byte, ones, chosen = b.inttoptr(values[0], I8.as_pointer()), values[1], values[2]
        b.atomic_rmw("and", byte, b.not_(chosen), "monotonic")
        b.atomic_rmw("or", byte, ones, "monotonic")
        return context.get_dummy_value()

    return types.void(types.int64, types.uint8, types.uint8), lower


def atomic_read(_: Any, address: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        return b.load_atomic(b.inttoptr(values[0], I64.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), lower


def atomic_swap(_: Any, address: Any, value: Any) -> Any:
    return _atomic("xchg")


def atomic_add(_: Any, address: Any, value: Any) -> Any:
    return _atomic("add")


def _atomic(operation: str) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        word = b.inttoptr(values[0], I64.as_pointer())
        return b.atomic_rmw(operation, word, values[1], "seq_cst")

    return types.int64(types.int64, types.int64), lower


def call(_: Any, function: Any, arguments: Any) -> Any:
    def lower(context: Any, b: Builder, _: Any, values: Any) -> Value:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        words = cgutils.unpack_tuple(b, values[1], len(arguments))
        b.call(b.inttoptr(values[0], kind.as_pointer()), words)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), lower


def fast_exp2(_: Any, a: Any) -> Any:
    return a(a), lambda _, b, __, values: _exp2_float32(b, values[0])


def _exp2_float32(b: Builder, a: Value) -> Value:
    """2**n times a series in what is left. Unlike the C library's, it vectorises."""
    tiny, huge = b.fcmp_ordered("<", a, F32(-125.5)), b.fcmp_ordered(">", a, F32(125.5))
    power = b.select(b.or_(tiny, huge), F32(0), a)
    # Beside 1.5 * 2**23, float32 has room for integers only, and keeps n in its last bits.
    shifted = b.fadd(power, F32(1.5 * 2**23))
    rest = b.fsub(power, b.fsub(shifted, F32(1.5 * 2**23)))
    series = F32(0)
    for order in range(6, -1, -1):
        term = F32(math.log(2) ** order / math.factorial(order))
        series = b.fadd(b.fmul(series, rest, flags=["contract"]), term, flags=["contract"])
    two_to_the_n = b.bitcast(b.shl(b.add(b.bitcast(shifted, I32), I32(127)), I32(23)), F32)
    return b.select(tiny, F32(0), b.select(huge, F32(math.inf), b.fmul(series, two_to_the_n)))


def _call(b: Builder, operation: str, value: Value) -> Value:
    kind, name = (
        ir.FunctionType(value.type, [value.type]),
        f"llvm.{operation}.{value.type.intrinsic_name}",
    )
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), [value])


INTRINSICS = {  # this module's public functions
    name: intrinsic(value)
    for name, value in dict(globals()).items()
    if isfunction(value) and value.__module__ == __name__ and not name.startswith("_")
}
