"""`nbnorm info` says "ready" only of what can run."""

import json

import pytest

from ..support import python

WITH_A_CARD = """
import sys
from types import SimpleNamespace as Fake
major, minor = map(int, sys.argv[1].split("."))
card = dict(name=b"Card", major=major, minor=minor, multiProcessorCount=8, totalGlobalMem=2**33)
runtime = Fake(
    getDeviceCount=lambda: 1, getDeviceProperties=lambda _: card, driverGetVersion=lambda: 13000,
    getDevice=lambda: 0, deviceGetAttribute=lambda which, _: {75: major, 76: minor}[which],
)
sys.modules["cupy"] = Fake(cuda=Fake(runtime=runtime))
sys.modules.update(dict.fromkeys(sys.argv[2:]))
from nbnorm.cli import main
sys.exit(main(["info", "--json"]))
"""


def info(capability, *unimportable, **environment):
    done = python("-c", WITH_A_CARD, capability, *unimportable, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.compiler
def test_the_oldest_card_that_we_take_is_ready():
    facts = info("7.5")
    assert not {"cuda", "cpu"} & facts["missing"].keys()
    assert facts["devices"][1] == "GPU 0: Card, sm_75, 8 SMs, 8 GiB"


def test_a_card_that_is_too_old():
    facts = info("7.0")
    assert "it is sm_70, and sm_75 is needed" in facts["missing"]["cuda"]
    assert "sm_70 (too old)" in facts["devices"][1]


@pytest.mark.compiler
def test_a_card_that_the_compiler_does_not_know():
    assert "does not compile for sm_990" in info("99.0")["missing"]["cuda"]


@pytest.mark.parametrize("module", ["cuda.core", "numba.cuda", "cuda.pathfinder"])
def test_a_gpu_compiler_that_cannot_be_imported(module):
    assert "numba-cuda cannot be imported" in info("9.0", module)["missing"]["cuda"]


def test_a_cpu_compiler_that_cannot_be_imported_or_is_turned_off():
    assert "Numba cannot be imported" in info("9.0", "llvmlite")["missing"]["cpu"]
    assert "unset NUMBA_DISABLE_JIT" in info("7.0", NUMBA_DISABLE_JIT=1)["missing"]["cpu"]
