"""The arguments of one step kernel: checked, made dense, and put before the passes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from . import checks
from .arrays import HOST, Array
from .errors import BackendError
from .forks import uninterrupted
from .forms import Layout, contiguous_form
from .gpu.limits import admit
from .passes import Passes, parameter_of
from .places import Place, place_of
from .problem import Outline
from .records import Parameter
from .staging import Stage


class Operands:
    """Arrays by their argument's name. The first tensor sets the sizes and the memory order.

    Args:
        target: the one argument that is written. If it is "out" and that is None, it is made.
    """

    def __init__(self, tensors: dict[str, Any], per_channel: dict[str, Any], target: str) -> None:
        (leader, x), *others = tensors.items()
        self.x, self.layout = checks.tensor(x, 1, leader)
        self.arrays = {leader: self.x}
        for name, value in others:
            self.arrays[name] = checks.like(value, name, self.x, leader)
        for name, value in per_channel.items():
            if value is not None or name != "out":
                self.arrays[name] = checks.per_channel(value, name, self.x, self.layout, leader)
        read = {name: array for name, array in self.arrays.items() if name != target}
        checks.outputs({target: self.arrays.get(target)}, {**read})
        self.target, self._tensor_names = target, tuple(tensors)
        if self.x.device != HOST:
            admit(Outline(self.layout, self.tensors, False, reduces=target not in tensors))
        self.place = place_of(self.x, self.arrays.values(), {target: self.arrays.get(target)})

    @property
    def tensors(self) -> tuple[Array, ...]:
        return tuple(self.arrays[name] for name in self._tensor_names)

    def address(self, name: str) -> int:
        return self.arrays[name].address

    def parameter(self, name: str) -> Parameter:
        return parameter_of(self.arrays.get(name))

    def run(self, engine: Engine, queue: Callable[[Passes], None], if_empty: float | None) -> Any:
        """Run what `queue` queues, which sees dense `arrays`. Returns the target.

        An empty tensor runs nothing, and fills the target with `if_empty` unless that is None.
        """
        with self.place as place:
            if self.target not in self.arrays:
                form = contiguous_form((self.layout.channels,), self.x.form.dtype.real)
                self.arrays[self.target] = place.empty(form)
            target = self.arrays[self.target]
            if self.x.form.size:
                stage = Stage(place, self.layout)
                for name, array in self.arrays.items():
                    dense = stage.tensor if name in self._tensor_names else stage.per_channel
                    self.arrays[name] = dense(array, read=name != "out", write=name == self.target)
                passes = engine(self)
                queue(passes)
                passes.run()
                stage.commit()
            elif target.form.size and if_empty is not None:
                with place.computing():
                    place.view(target)[...] = if_empty
        return target.native


Engine = Callable[[Operands], Passes]


def native_passes(operands: Operands) -> Passes:
    return device_passes(operands.place, operands.layout, operands.tensors)


def device_passes(place: Place, layout: Layout, tensors: tuple[Array, ...]) -> Passes:
    """Those of the device that holds the tensors."""
    if place.device == HOST:
        return cpu_passes()(place, layout)
    from .gpu.launch import gpu
    from .gpu.passes import GpuPasses
    from .gpu.policy import AUTOMATIC

    return GpuPasses(place, layout, tensors, gpu(place.device), AUTOMATIC)


@cache
def cpu_passes() -> Callable[[Place, Layout], Passes]:
    return uninterrupted(_import_cpu_passes)


def _import_cpu_passes() -> Callable[[Place, Layout], Passes]:
    try:
        import numba

        from .cpu.passes import CpuPasses
    except Exception as error:  # packages that do not match fail in many ways
        raise BackendError(
            f"Numba cannot be imported ({type(error).__name__}: {error}); install nbnorm-cuda again"
        ) from error
    if numba.config.DISABLE_JIT:
        raise BackendError("the CPU kernels must be compiled; unset NUMBA_DISABLE_JIT")
    return CpuPasses
