"""Instance norm on the cuDNN back end: on a GPU, and with a stand-in for the library."""

from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import BY_NAME
from nbnorm.testing.arrays.transfer import LAYOUTS, channels_last, to_device, to_host
from nbnorm.testing.judges.implementations import Implementation
from nbnorm.testing.judges.parity import Parity
from nbnorm.testing.oracle.cases import Case
from nbnorm.testing.problem import Problem

from ..support import DTYPES, Runner, assert_within_tolerance, normal, unaligned
from ..support.allocations import before_each_allocation
from .host_batch_norm import HostBatchNorm, OnHost

SMALL, LARGE = (3, 6, 9, 7), (3, 16, 64, 64)  # channels-last, one is copied and the other is not


@pytest.fixture
def stand_in(monkeypatch, no_plans):
    library = HostBatchNorm()
    library.install(monkeypatch)
    return library


@pytest.fixture(params=["stand-in", pytest.param("cudnn", marks=pytest.mark.cudnn)])
def cudnn(request):
    """The back end's class."""
    if request.param == "cudnn":
        return nbnorm.cudnn.Backend
    request.getfixturevalue("stand_in")
    return OnHost


def own_kernels(cudnn):
    return BY_NAME["cpu" if cudnn.on_host else "cuda"]


def case_of(shape, layout="nhwc", dtype="float32", **options):
    """Instances differ in offset and spread, so that mixing two up shows."""
    random, each = np.random.default_rng(2), (*shape[:2], *[1] * (len(shape) - 2))
    x = normal(shape) * random.uniform(1, 2, each) + random.uniform(-1, 1, each)
    return Case.around(LAYOUTS[layout](x.astype(dtype)), num_groups=shape[1], **options)


@pytest.mark.parametrize("mode", ["auto", "spatial", "persistent"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_training(cudnn, dtype, layout, mode):
    for shape in [SMALL, LARGE, (1, 5, 50), (4, 1, 33), (1, 1, 40), (2, 4, 3, 5, 6)]:
        case = case_of(shape, layout, dtype)
        results = Runner(cudnn(mode)).check(case)
        assert results["y"].strides == results["dx"].strides == case.x.strides


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_back_ends_forward_feeds_the_others_backward(cudnn, layout, shape):
    case = case_of(shape, layout)
    Runner(cudnn()).check(case, backward=own_kernels(cudnn))
    Runner(own_kernels(cudnn)).check(case, backward=cudnn())


@pytest.mark.parametrize("shape", [SMALL, LARGE, (1, 6, 9, 7)])
def test_options_and_odd_arrays(cudnn, shape):
    runner, case = Runner(cudnn()), case_of(shape, dtype="float16")
    for options in ({"momentum": 1}, {"momentum": -0.125}, {"eps": 0}):
        runner.check(replace(case, options=options))
    for name in ("x", "dy", "weight", "bias", "running_mean", "running_var"):
        runner.check(replace(case, **{name: unaligned(getattr(case, name))}))
    runner.check(replace(case, weight=case.weight.astype("float16"), bias=None))
    runner.check(replace(case, running_mean=case.running_mean.astype("float64")))
    runner.check(replace(case, weight=None, bias=None, running_mean=None, running_var=None))
    Runner(cudnn("persistent", check_overflow=True)).check(case)


def test_channels_on_a_middle_axis(cudnn):
    case = case_of((2, 3, 4, 5))
    x = np.ascontiguousarray(case.x.swapaxes(1, 2)).swapaxes(1, 2)
    Runner(cudnn()).check(replace(case, x=x))


@pytest.mark.parametrize("out", ["new", "given", "in_place"])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_the_fuzzers_properties(cudnn, shape, out):
    problem = Problem(shape, layout="channels_last", norm="instance", out=out)
    peer = Implementation(cudnn(), "one_pass", repeatable=False)
    verdict = Parity([Implementation(own_kernels(cudnn)), peer])(problem)
    assert (verdict.findings, verdict.refusals) == ([], {})
    assert {"direct", "crossed"} <= set(verdict.checks)


@pytest.mark.cudnn
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_captured_call_replays(cupy, shape):
    case = case_of(shape)
    x, dy, weight, bias = map(to_device, (case.x, case.dy, case.weight, case.bias))

    def step():
        y, saved = nbnorm.instance_norm(x, weight, bias, backend="cudnn")
        return y, nbnorm.instance_norm_backward(dy, saved)

    step()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y, grads = step()
        captured = stream.end_capture()
        for _ in range(2):
            captured.launch(stream)
        stream.synchronize()
    bounds = case.bars()
    for name, array in {"y": y, "dx": grads.dx, "dweight": grads.dweight}.items():
        assert bounds[name].worst(to_host(array)) <= 1


@pytest.mark.parametrize(
    ("shape", "layout", "calls"),
    [
        (LARGE, "nchw", [(1, 48, 64, 64)]),
        (LARGE, "nhwc", [(64, 16, 8, 8)] * 3),
        (SMALL, "nhwc", [(1, 18, 7, 9)]),
        ((2, 5, 128, 128), "nhwc", [(1, 10, 128, 128)]),  # a sample's statistics are not aligned
        ((1, 6, 4, 4), "nhwc", [(4, 6, 2, 2)]),
    ],
)
def test_only_large_aligned_samples_get_a_call_each(stand_in, shape, layout, calls):
    Runner(OnHost()).check(case_of(shape, layout))
    assert stand_in.launched == calls


def test_samples_share_their_buffers_and_keep_no_reserve(stand_in):
    stand_in.buffer_bytes, launches_before = 64, []
    with before_each_allocation("cpu", lambda _: launches_before.append(len(stand_in.launched))):
        _, saved = nbnorm.instance_norm(channels_last(normal(LARGE)), backend=OnHost())
    assert (set(launches_before), len(stand_in.launched), saved._reserve) == ({0}, 3, {})


@pytest.mark.parametrize("options", [{}, {"running_ddof": 0}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_norm_is_still_one_call(stand_in, layout, options):
    Runner(OnHost()).check(Case.around(LAYOUTS[layout](normal(LARGE)), **options))
    assert stand_in.launched == [LARGE]


@pytest.mark.parametrize(
    ("mode", "options", "cause"),
    [
        ("auto", {"num_groups": 4}, "group norm needs the cuda or the cpu back end"),
        ("auto", {"activation": "relu"}, "fuses no activation or residual"),
        ("persistent", {"residual": True}, "fuses no activation or residual"),
        ("per-activation", {}, "per-activation mode takes batch norm only"),
        ("graph", {}, "graph mode takes batch norm only"),
    ],
)
def test_a_refusal_names_its_cause_and_falls_back(cudnn, mode, options, cause):
    case = Case.around(channels_last(normal((2, 8, 5, 5))), **{"num_groups": 8, **options})
    own = own_kernels(cudnn)
    for forward, backward in ((cudnn(mode), own), (own, cudnn(mode))):
        with pytest.raises(nbnorm.BackendError, match=cause):
            case.run(forward, cudnn.on_host, backward)
    assert_within_tolerance(case, case.run((cudnn(mode), own), cudnn.on_host))
