"""What a kernel finds in `numba.cuda`, on the simulator."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from ....kernels.gpu.codegen import cudasim
from ..findings import Fault, NotSimulated
from .machine import BLOCK, Machine, Meeting
from .memory import WARP, Array, Memory
from .numbers import caster, garbage, numpy_dtype

ALL_LANES = 2**WARP - 1
ATOMICS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "and_", "or_", "xor")},
    "max": max,
    "min": min,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}
ONLY_ON_A_GPU = ("match_any_sync", "match_all_sync", "nanosleep", "brev", "clz", "fp16", "cg")


def install() -> Machine:
    """For the rest of this process, which must have NUMBA_ENABLE_CUDASIM=1."""
    cuda, libdevice = import_module("numba.cuda"), import_module("numba.cuda.libdevice")
    machine = Machine(lambda thread: setattr(cuda, "laneid", thread % WARP))
    arrays, warps = _Arrays(machine), _Warps(machine)
    indices = {
        name: vars(machine)[name] for name in ("threadIdx", "blockIdx", "blockDim", "gridDim")
    }
    vars(cuda).update(
        {name: _Absent(f"cuda.{name}") for name in ONLY_ON_A_GPU},
        **indices,
        **_of_the_block(machine),
        **{name: getattr(warps, name) for name in vars(_Warps) if not name.startswith("_")},
        **{f"threadfence{scope}": lambda: None for scope in ("", "_block", "_system")},
        jit=_jit,
        warpsize=WARP,
        shared=SimpleNamespace(array=arrays.shared),
        local=SimpleNamespace(array=arrays.local),
        const=SimpleNamespace(array_like=lambda array: array),
        atomic=_Absent("cuda.atomic", **{name: partial(_atomic, name) for name in ATOMICS}),
        fma=_fma,
        selp=lambda condition, a, b: a if condition else b,
        popc=lambda bits: int(bits).bit_count(),
        ffs=lambda bits: (int(bits) & -int(bits)).bit_length(),
    )
    vars(libdevice).update({name: _from_math(name) for name in vars(libdevice) if name[0] != "_"})
    vars(cuda)["libdevice"] = libdevice
    # For `nbnorm.kernels.device`.
    cudasim.BINDINGS.update(cuda=cuda, shared=arrays.records, shuffle_down=warps._record_down)
    return machine


def _jit(function: Any = None, *_: Any, signatures: Any = None, **options: Any) -> Any:
    if not hasattr(function, "__code__"):  # only options, and perhaps signatures
        return partial(_jit, signatures=function, **options)
    function.py_func, function.launch_bounds = function, options.get("launch_bounds")
    function.signatures = signatures if isinstance(signatures, list | None) else [signatures]
    return function


class _Absent:
    """A function or namespace, of which the simulator has only the given members."""

    def __init__(self, name: str, **members: Any) -> None:
        vars(self).update(members, _name=name)

    def __call__(self, *_: Any) -> NoReturn:
        raise NotSimulated(f"it uses {self._name}")

    def __getattr__(self, member: str) -> "_Absent":
        return _Absent(f"{self._name}.{member}")


def _fma(a: Any, b: Any, c: Any) -> Any:
    return type(a * b + c)(np.float64(a) * b + c)


def _from_math(name: str) -> Any:
    known: dict[str, Any] = vars(math) | {
        "rsqrt": lambda x: 1 / np.sqrt(np.float64(x)),
        "fma": _fma,
    }
    if name not in known and name.endswith("f") and name[:-1] in known:
        return lambda *values: caster(np.float32)(known[name[:-1]](*values))
    return known.get(name, _Absent(f"libdevice.{name}"))


def _atomic(name: str, array: Array, key: Any, *values: Any) -> Any:
    return array.update(key, lambda old: ATOMICS[name](old, *values), sys._getframe(1))


def _of_the_block(machine: Machine) -> dict[str, Callable[..., Any]]:
    def along(axes: int, value: Callable[[str], int]) -> Any:
        return value("x") if axes == 1 else tuple(map(value, "xyz"[:axes]))

    def position(axis: str) -> int:
        block, size = getattr(machine.blockIdx, axis), getattr(machine.blockDim, axis)
        return block * size + getattr(machine.threadIdx, axis)

    def length(axis: str) -> int:
        return getattr(machine.gridDim, axis) * getattr(machine.blockDim, axis)

    def vote(count: Callable[[Any], Any], condition: Any) -> int:
        arrivals = machine.meet(Meeting(BLOCK), sys._getframe(1), bool(condition))
        return int(count(arrival.value for arrival in arrivals.values()))

    def syncthreads() -> None:
        machine.meet(Meeting(BLOCK), sys._getframe(1))

    return {
        "grid": lambda axes: along(axes, position),
        "gridsize": lambda axes: along(axes, length),
        "syncthreads": syncthreads,
        "syncthreads_count": partial(vote, sum),
        "syncthreads_and": partial(vote, all),
        "syncthreads_or": partial(vote, any),
    }


class _Arrays:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def shared(self, shape: Any, dtype: Any, alignment: Any = None) -> Array:
        """Each call in the source has one. All those of no size are the launch's dynamic one."""
        arrays, site = self._machine.block.shared, _site(sys._getframe(1))
        if shape == 0:
            shape, site = self._machine.shared_bytes // numpy_dtype(dtype).itemsize, None
        if site not in arrays:
            arrays[site] = self._unset("shared", shape, dtype)
        if arrays[site].dtype != numpy_dtype(dtype):
            raise NotSimulated("it views dynamic shared memory as two types")
        return arrays[site]

    def local(self, shape: Any, dtype: Any, alignment: Any = None) -> Array:
        return self._unset("local", shape, dtype)

    def records(self, length: int, like: Any) -> Array:
        arrays, site = self._machine.block.shared, _site(sys._getframe(1))
        if site not in arrays:
            memory = Memory("shared", (length,), object, lambda v: v, True, self._machine.watch)
            arrays[site] = memory.filled_with([like] * length, is_set=False)
        return arrays[site]

    def _unset(self, name: str, shape: Any, dtype: Any) -> Array:
        shape = shape if isinstance(shape, tuple) else (shape,)
        memory = Memory(name, shape, numpy_dtype(dtype), caster(dtype), True, self._machine.watch)
        return memory.filled_with([garbage(dtype)] * math.prod(shape), is_set=False)


def _site(frame: FrameType) -> Any:
    return frame.f_code, frame.f_lasti


class _Warps:
    """Its public methods are `numba.cuda`'s functions of those names."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def syncwarp(self, mask: int = ALL_LANES) -> None:
        self._exchange(mask, None, sys._getframe(1))

    def shfl_sync(self, mask: int, value: Any, lane: int) -> Any:
        return self._shuffle(mask, value, int(lane) % WARP)

    def shfl_up_sync(self, mask: int, value: Any, delta: int) -> Any:
        return self._shuffle(mask, value, self._lane - int(delta))

    def shfl_down_sync(self, mask: int, value: Any, delta: int) -> Any:
        return self._shuffle(mask, value, self._lane + int(delta))

    def shfl_xor_sync(self, mask: int, value: Any, lane_mask: int) -> Any:
        return self._shuffle(mask, value, self._lane ^ int(lane_mask))

    def ballot_sync(self, mask: int, condition: Any) -> int:
        votes = self._exchange(mask, condition, sys._getframe(1))
        return sum(1 << lane for lane, vote in votes.items() if vote)

    def all_sync(self, mask: int, condition: Any) -> bool:
        return all(self._exchange(mask, condition, sys._getframe(1)).values())

    def any_sync(self, mask: int, condition: Any) -> bool:
        return any(self._exchange(mask, condition, sys._getframe(1)).values())

    def activemask(self) -> int:
        """The lanes that reach this line together depend on the hardware."""
        raise NotSimulated("it uses cuda.activemask")

    def lanemask_lt(self) -> int:
        return (1 << self._lane) - 1

    @property
    def _lane(self) -> int:
        return self._machine.thread % WARP

    def _record_down(self, record: Any, distance: int) -> Any:
        source = self._lane + distance
        return self._exchange(ALL_LANES, record, sys._getframe(1)).get(source, record)

    def _shuffle(self, mask: int, value: Any, source: int) -> Any:
        frame = sys._getframe(2)
        values = self._exchange(mask, value, frame)
        if source in values or not 0 <= source < WARP:
            return values.get(source, value)
        self._machine.watch.note_undefined(f"shuffles from lane {source}, which is absent", frame)
        return garbage(type(value))

    def _exchange(self, mask: int, value: Any, frame: FrameType) -> dict[int, Any]:
        """What each lane has brought."""
        machine, mask = self._machine, int(mask) & ALL_LANES
        if not mask >> self._lane & 1:
            raise Fault("barrier", f"{machine.watch.now} is not in its own mask, {mask:#x}")
        arrivals = machine.meet(Meeting(machine.thread // WARP, mask), frame, value)
        return {thread % WARP: arrival.value for thread, arrival in arrivals.items()}
