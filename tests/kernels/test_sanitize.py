"""What can be known of `python -m tests.stress.sanitize` without the sanitizer."""

import pytest

from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.gpu.codegen.variants import all_variants

from ..simulator import Simulator
from ..stress.sanitize import LAUNCHED, PLANTED, STARTED, Outcome
from ..stress.workload import trials
from ..support import DTYPES, Runner
from ..support.cards import H100, T4

CLEAN = "========= ERROR SUMMARY: 0 errors\n"
EVERY_KERNEL = "".join(f"{LAUNCHED} {variant.name}\n" for variant in all_variants())


class Planner(Simulator):
    """It lists the launches, and runs none."""

    def __init__(self, policy, props, listed):
        super().__init__(policy, props)
        self.run = lambda launch, memory: listed.append(launch)


@pytest.mark.parametrize("props", [H100, T4], ids=["H100", "T4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_workload_reaches_every_kernel(dtype, props):
    launches = []
    for _, policy, run in trials(dtype):
        run(Runner(Planner(policy, props, launches)))
    wanted = set(all_variants([FLOATS[dtype]]))
    assert {launch.variant for launch in launches} == wanted

    in_groups = [launch for launch in launches if launch.cooperative]
    alone = [launch for launch in launches if not launch.cooperative]
    for group in (in_groups, alone):
        assert {launch.variant for launch in group} >= {
            variant
            for variant in wanted
            if variant.kernel.name.startswith(("nchw_persistent", "nhwc_persistent"))
        }
    several_warps = [launch for launch in in_groups if launch.block[0] * launch.block[1] > 64]
    assert len({launch.variant.kernel for launch in several_warps}) == 4
    assert max(launch.grid[0] * launch.grid[1] for launch in in_groups) <= 48


@pytest.mark.parametrize(
    ("subject", "status", "output", "fault"),
    [
        ("float32", 0, EVERY_KERNEL + CLEAN, None),
        ("float32", 0, EVERY_KERNEL, "exit status 0"),
        ("float32", 1, EVERY_KERNEL + CLEAN, "exit status 1"),
        ("float32", 0, EVERY_KERNEL + "RACECHECK SUMMARY: 2 hazards displayed", "2 hazards"),
        ("float32", 0, CLEAN, "never launched: "),
        ("float32", None, f"{STARTED} first\n{STARTED} second\n", "timed out in ['second']"),
        (PLANTED, 86, "========= Error: Race reported between", None),
        (PLANTED, 0, CLEAN, "not reported"),
        (PLANTED, 1, "ImportError", "not reported"),
    ],
    ids=range(9),
)
def test_only_a_whole_and_silent_run_is_clean(subject, status, output, fault):
    found = Outcome("racecheck", subject, status, output, 1.0).fault()
    assert found is None if fault is None else fault in found
