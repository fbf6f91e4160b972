"""Teaches Numba the loops behind `intrinsics.range32` and `intrinsics.unrolled`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda import cgutils
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import lower_builtin, models, register_model


class Loop(types.SimpleIteratorType):  # type: ignore[misc]
    """A 32-bit counter, a comparison and an addition."""

    def __init__(self, unrolled: bool) -> None:
        self.unrolled = unrolled
        super().__init__("unrolled" if unrolled else "range32", types.int32)


RANGE32, UNROLLED = Loop(False), Loop(True)


@register_model(Loop)
class _Model(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Loop) -> None:
        counter = types.EphemeralPointer(types.int32)
        fields = [("counter", counter), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, kind, fields)


def new_loop(context: Any, builder: Any, kind: Loop, start: Any, stop: Any, step: Any) -> Any:
    loop = context.make_helper(builder, kind)
    loop.counter, loop.stop, loop.step = cgutils.alloca_once_value(builder, start), stop, step
    return loop._getvalue()


def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    (kind,) = signature.args
    if kind.unrolled:
        _demand_unrolling(builder)
    loop = context.make_helper(builder, kind, arguments[0])
    value = builder.load(loop.counter)
    result.set_valid(builder.icmp_signed("<", value, loop.stop))
    result.yield_(value)
    builder.store(builder.add(value, loop.step), loop.counter)


def _demand_unrolling(builder: Any) -> None:
    """C's `#pragma unroll`, for the loop whose header is being written.

    LLVM looks for it on the jumps back to the header. Numba has yet to write those, and offers no
    hook, so this watches the builder for them.
    """
    header, module = builder.block, builder.module
    demand = module.add_metadata(["llvm.loop.unroll.full"])
    hint = ir.MDValue(module, [], str(len(module.metadata)))
    hint.operands = (hint, demand)  # a loop's metadata starts with itself

    def watched(write_jump: Callable[..., Any]) -> Callable[..., Any]:
        def write(*operands: Any) -> Any:
            jump = write_jump(*operands)
            if any(operand is header for operand in operands):
                jump.set_metadata("llvm.loop", hint)
            return jump

        return write

    builder.branch, builder.cbranch = watched(builder.branch), watched(builder.cbranch)


lower_builtin("iternext", Loop)(iternext_impl(RefType.UNTRACKED)(_advance))
