import gc
import importlib.util
import os
import sys
from functools import cache

import hypothesis
import pytest

from nbnorm.backends import BY_NAME
from nbnorm.cli.info import missing_backends

from .support import Runner, forget_plans

REQUIRE_GPU = os.environ.get("NBNORM_REQUIRE_GPU") == "1"

sys.modules["kernels"] = None  # transformers would take the checkout's folder for Hugging Face's

# Most of the time goes into Numba's compiler, whose many small objects keep the collector busy.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), max_examples=2000, derandomize=False
)
hypothesis.settings.load_profile("quick")  # unless --hypothesis-profile=long


@cache
def _reasons_to_skip():
    missing = missing_backends()
    compiler = None if importlib.util.find_spec("numba_cuda") else "numba-cuda is not installed"
    return {"gpu": missing.get("cuda"), "cudnn": missing.get("cudnn"), "compiler": compiler}


def pytest_runtest_setup(item):
    for marker, reason in _reasons_to_skip().items():
        if reason and item.get_closest_marker(marker):
            pytest.skip(f"needs {marker}: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if REQUIRE_GPU and report.skipped and not item.get_closest_marker("optional"):
        report.outcome = "failed"
        report.longrepr = f"NBNORM_REQUIRE_GPU=1 allows no skip. {report.longrepr[2]}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runner(request):
    """Each of our own back ends."""
    return Runner(BY_NAME[request.param])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_plans():
    """For a test that patches a planner: no plan from before it runs, and none of its own after."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
