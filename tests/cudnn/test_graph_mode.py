"""Batch norm by cuDNN's graph API. Each new problem compiles, so the shapes are few."""

from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.cudnn import library
from nbnorm.cudnn.batch_norm import binding, graph
from nbnorm.cudnn.graph import nodes
from nbnorm.kernels import checks
from nbnorm.kernels.tensor.context import context_of
from nbnorm.testing.arrays.transfer import LAYOUTS, channels_last, to_device, to_host
from nbnorm.testing.judges.implementations import present
from nbnorm.testing.judges.parity import Parity
from nbnorm.testing.oracle.cases import Case
from nbnorm.testing.problem import Problem

from ..support import Runner, assert_within_tolerance, normal, unaligned, varied
from ..support.allocations import before_each_allocation
from ..support.cudnn import FakeCudnn

needs_cudnn = pytest.mark.cudnn
GRAPH = Runner(nbnorm.cudnn.Backend("graph"))
SHAPE = (16, 64, 14, 14)
FUSIONS = {
    "relu": {"activation": "relu"},
    "add+relu": {"activation": "relu", "residual": True},
    "silu": {"activation": "silu"},
}


class GraphOnHost(nbnorm.cudnn.Backend):
    """A refusal while planning needs neither the library nor a device."""

    on_host = True


def fused(name, layout, dtype, shape=SHAPE):
    case = Case.around(LAYOUTS[layout](normal(shape, dtype)), **FUSIONS[name])
    if name != "silu":  # cuDNN may round before it looks at the sign
        case.dy[np.abs(case.forward().z) < 0.05] = 0
    return case


@needs_cudnn
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_training(dtype, layout):
    case = Case.around(LAYOUTS[layout](normal(SHAPE, dtype)))
    GRAPH.check(case)
    for other in ("cuda", "cudnn"):
        GRAPH.check(case, backward=other)
        assert_within_tolerance(case, case.run(other, False, GRAPH.backend))


@needs_cudnn
@pytest.mark.parametrize("shape", [(37, 8), (6, 12, 50), (2, 4, 3, 5, 6), (140000, 4)])
def test_other_ranks_and_a_tall_batch(shape):
    GRAPH.check(Case.around(normal(shape)))


@needs_cudnn
@pytest.mark.parametrize("name", ["relu", "add+relu"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dy_stops_at_a_unit_that_is_off(layout, name):
    case = fused(name, layout, "float16")
    off = (case.forward().z < -0.05).reshape(SHAPE)
    case.dy[off] = np.resize([np.inf, np.nan, -np.inf], off.sum())
    GRAPH.check(case)


@needs_cudnn
def test_options_and_odd_arrays():
    x = channels_last(normal(SHAPE, "float16"))
    for options in ({"running_ddof": 0}, {"momentum": 1}, {"momentum": -0.125}, {"eps": 0}):
        GRAPH.check(Case.around(x, **options))
    case = Case.around(x)
    for name in ("x", "dy", "weight", "bias", "running_mean", "running_var"):
        GRAPH.check(replace(case, **{name: unaligned(getattr(case, name))}))
    GRAPH.check(replace(case, weight=None, bias=None, running_mean=None, running_var=None))


@needs_cudnn
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", ["relu", "add+relu"])
def test_relu(name, dtype):
    GRAPH.check(fused(name, "nhwc", dtype))


@needs_cudnn
def test_silu():
    GRAPH.check(fused("silu", "nhwc", "float32"))


@needs_cudnn
@pytest.mark.parametrize("name", ["relu", "add+relu"])
def test_fusion_on_channels_first_data(name):
    GRAPH.check(fused(name, "nchw", "float16"))


@needs_cudnn
@pytest.mark.parametrize(("name", "channels"), [("relu", 12), ("add+relu", 8), ("add+relu", 24)])
def test_relu_on_few_channels(name, channels):
    GRAPH.check(fused(name, "nhwc", "float32", (9, channels, 7, 7)))


@needs_cudnn
def test_only_a_backward_with_no_mask_takes_another_forward():
    case = fused("relu", "nhwc", "float16")
    assert_within_tolerance(case, case.run("cuda", False, GRAPH.backend))
    GRAPH.check(case, backward="cuda")
    case = fused("add+relu", "nhwc", "float16")
    for other in ("cuda", "cudnn"):
        with pytest.raises(nbnorm.BackendError, match="own forward"):
            GRAPH.run(case, backward=other)
        with pytest.raises(nbnorm.BackendError, match="mask of graph mode's own forward"):
            case.run(other, False, GRAPH.backend)


@needs_cudnn
def test_a_captured_call_replays(cupy):
    case = Case.around(channels_last(normal(SHAPE, "float16")))
    x, weight, bias = map(to_device, (case.x, case.weight, case.bias))
    y, _ = nbnorm.batch_norm(x, weight, bias, backend=GRAPH.backend)
    y.fill(0)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        nbnorm.batch_norm(x, weight, bias, out=y, backend=GRAPH.backend)
        captured = stream.end_capture()
        for _ in range(2):
            captured.launch(stream)
        stream.synchronize()
    assert case.bars()["y"].worst(to_host(y)) <= 1


@needs_cudnn
@pytest.mark.parametrize(
    "problem",
    [
        Problem((8, 16, 5, 5), "float32"),
        Problem((8, 16, 5, 5), "float16", layout="channels_last", activation="relu"),
        Problem((33, 8), "bfloat16", activation="relu", residual=True),
    ],
)
def test_the_fuzzers_properties(problem):
    verdict = Parity(present(["cuda", "cudnn-graph"])[0])(problem)
    assert verdict.findings == []
    assert "cudnn-graph" not in verdict.refusals


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "cause"),
    [
        ((4, 8, 3), "float32", {"training": False}, "no engine for inference"),
        ((4, 8, 3), "float64", {}, "no engine for float64"),
        ((4, 6, 3), "float32", {}, "multiple of 4 channels in float32, got 6"),
        ((4, 12), "bfloat16", {}, "multiple of 8 channels in bfloat16, got 12"),
        ((4, 8, 3), "float32", {"ddof": 1}, "ddof=0 only"),
        ((4, 8, 3), "float32", {"activation": "silu"}, "SiLU on channels-last"),
        ((4, 8), "float16", {"activation": "silu"}, "rounds SiLU's gradient"),
        ((4, 12), "float32", FUSIONS["add+relu"], "8 channels for its ReLU mask, got 12"),
        ((4, 12, 3), "float32", FUSIONS["relu"], "8 channels for its ReLU mask, got 12"),
        ((4, 8), "float32", {"activation": "leaky_relu"}, "fuses only ReLU"),
        ((4, 8), "float32", {"residual": True}, "fuses only ReLU"),
    ],
)
def test_a_refusal_names_its_cause_while_planning(shape, dtype, options, cause):
    case, backend = Case.around(varied(shape, dtype), **options), GraphOnHost("graph")
    with (
        before_each_allocation("cpu", lambda _: pytest.fail("it allocated first")),
        pytest.raises(nbnorm.BackendError, match=cause),
    ):
        case.run(backend, True)
    assert_within_tolerance(case, case.run((backend, "cpu"), True))


def test_a_backward_refuses_a_mask_that_is_not_its_own():
    with pytest.raises(nbnorm.BackendError, match="mask of graph mode's own forward"):
        fused("add+relu", "nhwc", "float32", (4, 8, 3)).run("cpu", True, GraphOnHost("graph"))


@pytest.mark.parametrize("running", [(0, 0), (1, 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fusion", [binding.PLAIN, binding.RELU, binding.ADD_RELU, binding.SILU])
def test_each_tensor_with_memory_gets_an_address(monkeypatch, fusion, layout, running):
    loaded, stated, launches = library.Library(FakeCudnn()), set(), []

    def tensor(identifier, _type, _shape, _strides, *flags):
        stated.update([] if nodes.VIRTUAL in flags else [identifier])
        return nodes.Node(nodes.TENSOR)

    def execute(_ctx, problem, _rules, addresses):
        stated.clear()
        problem.operations()
        launches.append(set(addresses) == stated and all(addresses.values()))

    monkeypatch.setattr(library, "_search", lambda: loaded)
    monkeypatch.setattr(nodes, "tensor", tensor)
    monkeypatch.setattr(graph, "execute", execute)
    x, view = checks.tensor(LAYOUTS[layout](normal((4, 8, 3))), 1)
    call, pair = graph.GraphNormalization(context_of(x), view, fusion), (1, 1)
    mask = call.train(1, 1, pair, 0.1, running, 1e-5, pair, residual=1)
    call.backward(1, 1, 1, pair, pair, 1e-5, pair, mask, dresidual=1)
    assert launches == [True, True]
