"""The simulator can fail."""

import pytest

from nbnorm.kernels.gpu.policy import Policy
from nbnorm.testing.oracle.cases import Case

from ..simulator import Fault, Simulator
from ..support import Runner, varied


def run_with(change):
    class Tampered(Simulator):
        def run(self, launch, memory):
            super().run(change(launch) if launch.cooperative else launch, memory)

    Runner(Tampered(Policy("nchw_persistent", threads=32))).check(Case.around(varied((48, 2, 256))))


def with_y(launch, choose):
    x, y, *rest = launch.arguments
    return launch._replace(arguments=(x, y._replace(address=choose(x.address, y.address)), *rest))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda launch: with_y(launch, lambda x, y: y + 16), "outside what it may touch"),
        (lambda launch: with_y(launch, lambda x, y: x), "store of 16 bytes.*outside"),
        (lambda launch: with_y(launch, lambda x, y: y + 4), "misaligned"),
        (lambda launch: launch._replace(block=(48, 1)), "hangs"),
        (lambda launch: launch._replace(cooperative=False), "hangs"),
    ],
)
def test_a_bad_launch_is_a_fault(change, message):
    with pytest.raises(Fault, match=message):
        run_with(change)
