"""Teaches Numba the iterator behind `holes.strided`: a counter, a comparison and an addition."""

from typing import Any

from numba import types
from numba.cuda import cgutils
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import lower_builtin, models, register_model


class Strided(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("strided", types.int32)


STRIDED = Strided()


@register_model(Strided)
class _Model(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Strided) -> None:
        counter = types.EphemeralPointer(types.int32)
        fields = [("counter", counter), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, kind, fields)


def new_strided(context: Any, builder: Any, start: Any, stop: Any, step: Any) -> Any:
    iterator = context.make_helper(builder, STRIDED)
    iterator.counter = cgutils.alloca_once_value(builder, start)
    iterator.stop, iterator.step = stop, step
    return iterator._getvalue()


def _advance(context: Any, builder: Any, _: Any, arguments: Any, result: Any) -> None:
    iterator = context.make_helper(builder, STRIDED, arguments[0])
    value = builder.load(iterator.counter)
    result.set_valid(builder.icmp_signed("<", value, iterator.stop))
    result.yield_(value)
    builder.store(builder.add(value, iterator.step), iterator.counter)


lower_builtin("iternext", Strided)(iternext_impl(RefType.UNTRACKED)(_advance))
