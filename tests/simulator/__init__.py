"""Runs the GPU kernels' own source on a CPU, one greenlet a thread.

It faults on what a GPU may let pass: an access outside an array or misaligned, a write to an input,
an access before the launch's turn, an index too wide for its type, a barrier that not all reach,
and a wait in a launch that is not cooperative.

It stands in for the driver's cuLaunchKernelEx alone, so planning, the plan cache and the packing of
arguments are the GPU's own code.
"""

import ctypes
import random
from contextlib import contextmanager
from unittest import mock

from nbnorm.backends import CudaBackend
from nbnorm.kernels import dispatch
from nbnorm.kernels.dtypes import BYTE
from nbnorm.kernels.gpu.codegen.variants import CLEAR_PARTIALS
from nbnorm.kernels.gpu.policy import AUTOMATIC, DeviceProps
from nbnorm.kernels.gpu.runtime.launch import ATTRIBUTE, CONFIG, COOPERATIVE, PackedLaunch
from nbnorm.kernels.pipeline.plan import HostCall, Operand, PlanBuilder
from nbnorm.kernels.tensor.layout import row_major

from ..support import forget_plans
from .machine import Machine
from .memory import Fault, Memory

__all__ = ["SMALL_CARD", "Fault", "Simulator", "standing_in"]

SMALL_CARD = DeviceProps(
    arch=90,
    multiprocessors=6,
    threads_per_sm=1024,
    blocks_per_sm=8,
    registers_per_sm=65536,
    shared_per_block=99 * 1024,
    l2_bytes=2**20,
    cooperative=True,
)


@contextmanager
def standing_in(backend):
    """Darknet's functions and the synchronised layer then use the back end's `passes`."""
    forget_plans()
    try:
        with mock.patch.multiple(
            dispatch, native_passes=backend.passes, native_staging=backend.staging
        ):
            yield
    finally:
        forget_plans()


class Simulator(CudaBackend):
    """The cuda back end, for host arrays. `launches` lists all that it has run."""

    name = "simulator"
    on_host = True

    def __init__(self, policy=AUTOMATIC, props=SMALL_CARD, seed=0):
        self.policy, self.props = policy, props
        self.launches = []
        self._random = random.Random(seed)

    def launcher(self, plan):
        if not hasattr(plan, "simulated"):
            plan.simulated = self._watch(plan)
        return plan.simulated

    def _watch(self, plan):
        """The kernels may touch the plan's operands and pieces of scratch, and nothing between."""
        memory, pieces, scratch = Memory(), [], plan.scratch

        def watched(nbytes):
            pieces.append(Operand(None, "", scratch(nbytes), row_major((nbytes,), BYTE), -1))
            return pieces[-1].address

        class Launcher:
            props = self.props

            def load(_, launch):
                return self._load(launch, memory)

        def build(metadata):
            built = PlanBuilder.build(plan, metadata)
            written = plan.written + pieces
            mapping = memory.map, (tuple(plan.arguments), tuple(written), tuple(pieces))
            return built._replace(steps=(HostCall(*mapping), *built.steps))

        plan.scratch, plan.build = watched, build
        return Launcher()

    def run(self, launch, memory):
        Machine(launch, memory, self._random).run()

    def _load(self, launch, memory):
        def submit(config, function, parameters, extra):
            """It reads the launch back from the driver's structures."""
            *sizes, _, attributes, count = CONFIG.unpack(config._obj)
            flags = ATTRIBUTE.iter_unpack(ctypes.string_at(attributes, ATTRIBUTE.size * count))
            decoded = launch._replace(
                grid=tuple(sizes[:2]),
                block=tuple(sizes[3:5]),
                shared_bytes=sizes[6],
                cooperative=(COOPERATIVE, 1) in flags,
                arguments=_unflatten(launch.arguments, iter(parameters._obj)),
            )
            status = self.run(decoded, memory)
            if decoded.variant != CLEAR_PARTIALS and not status:
                self.launches.append(decoded)
            return status

        return PackedLaunch(launch, 0, True, submit).start


def _unflatten(like, parameters):
    if isinstance(like, tuple):
        return tuple.__new__(type(like), [_unflatten(field, parameters) for field in like])
    kind = ctypes.c_double if type(like) is float else ctypes.c_int64
    return kind.from_address(next(parameters)).value
