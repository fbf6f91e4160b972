"""Our back ends keep every property on generated problems, and each property can fail."""

from dataclasses import replace
from itertools import count, islice
from math import prod
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from nbnorm import BackendError
from nbnorm.backends import CpuBackend
from nbnorm.backends.darknet import DarknetBackend
from nbnorm.kernels import passes
from nbnorm.kernels.formulas import activations
from nbnorm.kernels.tensor.array import numpy_view
from nbnorm.testing import Plan, Problem, Report, problems, replay
from nbnorm.testing.generate.scope import Scope
from nbnorm.testing.generate.strategies import depthwise_scope, draw_problems
from nbnorm.testing.judges.implementations import Implementation, present
from nbnorm.testing.judges.parity import Parity
from nbnorm.testing.oracle.bounds import CaseBounds

from ..simulator import Simulator
from ..support import DTYPES, forget_plans, long_run
from ..support.cudnn import few_examples
from ..support.separate_calls import on_the_host

CPU = Implementation(CpuBackend())
STEPS = Implementation(DarknetBackend(on_host=True), may_refuse=True)


class Apart(Simulator):
    """The GPU's mask is not the CPU's, and only here can one be handed to the other."""

    reserve = ("simulated mask",)

    def forward(self, plan, job):
        with mock.patch.object(passes, "MASK", *self.reserve):
            super().forward(plan, job)

    def backward(self, plan, job):
        with mock.patch.object(passes, "MASK", *self.reserve):
            super().backward(plan, job)


SIMULATOR = Implementation(Apart(), with_policy=Apart)


@given(problems())
def test_the_cpu_and_the_step_kernels(problem):
    assert Parity([CPU, STEPS])(problem).findings == []


@pytest.mark.parametrize("norm", ["group", "instance"])
@given(data=strategies.data())
def test_group_and_instance_norm_on_the_cpu(norm, data):
    dtypes = DTYPES if long_run() else ["float32"]  # each has its own kernels to compile
    verdict = Parity([CPU])(data.draw(problems(dtypes=dtypes, max_size=5000, norm=norm)))
    assert verdict.findings == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # its threads meet NaN and overflow
def test_the_gpu_kernels_in_the_simulator_beside_the_cpu():
    judge, report = Parity([CPU, SIMULATOR]), Report(seed=0)
    drawn = draw_problems(Scope(max_size=2000), report.seed)
    few_channels = (p for p in drawn if prod(p.shape) <= 8 * p.count)  # each is a slow block
    for problem in islice(few_channels, settings().max_examples // 4):
        report.add(judge(problem))
    assert report.findings == []
    assert {"plan", "direct", "crossed", "finite differences"} <= set(report.coverage["checks"])


@pytest.mark.cudnn
@given(problems())
def test_cuda_beside_cudnn_and_the_step_kernels(problem):
    assert Parity(present(["cuda", "cudnn", "steps"])[0])(problem).findings == []


@pytest.mark.cudnn
@pytest.mark.parametrize("norm", ["group", "instance"])
@few_examples(2)
@given(data=strategies.data())
def test_group_and_instance_norm_on_cuda_beside_cudnn(norm, data):
    problem = data.draw(problems(max_size=50_000, norm=norm))
    assert Parity(present(["cuda", "cudnn"])[0])(problem).findings == []


def depthwise_report(implementations, max_size, examples):
    judge, report = Parity(implementations), Report(seed=0)
    drawn = draw_problems(depthwise_scope(max_size=max_size), report.seed)
    for problem in islice((p for p in drawn if p.shape[1] <= max_size // 50), examples):
        report.add(judge(problem))
    return report


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_depthwise_kernels_in_the_simulator_beside_separate_calls(monkeypatch):
    separate = Implementation(on_the_host(monkeypatch), "one_pass", may_refuse=True)
    report = depthwise_report([SIMULATOR, separate], 400, settings().max_examples // 3)
    assert report.findings == []
    assert {"plan", "direct", "crossed", "shift"} <= set(report.coverage["checks"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("non_finite", ["nan_in_dy", "inf_in_dy"])
def test_a_tap_on_the_padding_may_be_nan_in_one_back_end_alone(monkeypatch, non_finite):
    separate = Implementation(on_the_host(monkeypatch), "one_pass", may_refuse=True)
    problem = Problem(
        shape=(2, 2, 1, 3), layout="channels_last", non_finite=non_finite, filter_size=3
    )
    for order in [SIMULATOR, separate], [separate, SIMULATOR]:
        verdict = Parity(order)(problem)
        assert (verdict.findings, "direct" in verdict.checks) == ([], True)


@pytest.mark.cudnn
def test_the_depthwise_kernels_beside_cudnn():
    report = depthwise_report(present(["cuda", "cudnn"])[0], 50_000, settings().max_examples // 2)
    assert report.findings == []
    assert report.coverage["checks"]["direct"] > report.examples / 2


def for_graph_mode(problem):
    """It refuses nearly all that is drawn, and a refusal passes."""
    return replace(
        problem,
        shape=(problem.shape[0] + 1, 8 * (1 + problem.shape[1] % 5), *problem.shape[2:]),
        dtype="float32" if problem.dtype == "float64" else problem.dtype,
        channel_axis=1,
        training=True,
        ddof=0,
        running_ddof=1,
        activation=problem.activation and "relu",
        residual=problem.residual and problem.activation is not None,
        plan=None,
    )


@pytest.mark.cudnn
@few_examples(4)
@given(problems(max_size=5000).map(for_graph_mode))
def test_cuda_beside_cudnn_in_graph_mode(problem):
    verdict = Parity(present(["cuda", "cudnn-graph"])[0])(problem)
    assert verdict.findings == []
    assert "cudnn-graph" not in verdict.refusals


class Tampered(CpuBackend):
    """`tamper` gets the job once it is done, and y or dx as an array."""

    name = "tampered"

    def __init__(self, forward=None, backward=None):
        self._tamper = {"forward": forward, "backward": backward}

    def forward(self, plan, job):
        super().forward(plan, job)
        plan.call(self._tamper_with, "forward", job, job.y)

    def backward(self, plan, job):
        super().backward(plan, job)
        plan.call(self._tamper_with, "backward", job, job.dx)

    def _tamper_with(self, place, direction, job, array):
        if self._tamper[direction]:
            self._tamper[direction](job, numpy_view(array))


PROBLEM = Problem((6, 3, 5), out="given", plan=Plan("planar"))
X = PROBLEM.case().x


def kinds(*implementations, problem=PROBLEM):
    return [finding.kind for finding in Parity(implementations)(problem).findings]


def spoil(_, array):
    array.flat[7] += 0.01


def spoil_if(condition):
    return lambda job, array: condition(job) and spoil(job, array)


@pytest.mark.parametrize(
    ("tampering", "check", "output"),
    [
        ({"forward": spoil}, "float64", "y"),
        ({"backward": spoil}, "float64", "dx"),
        ({"backward": lambda job, _: spoil(job, numpy_view(job.dy))}, "memory", "dy"),
        ({"forward": spoil_if(lambda job: numpy_view(job.x).min() > 0)}, "shift", "y"),
        (
            {"forward": spoil_if(lambda job: (numpy_view(job.x)[1:] == X[0]).any())},
            "permutation",
            "y",
        ),
        ({"forward": lambda *_: 1 / 0}, "error", ""),
    ],
)
def test_a_fault_is_put_down_to_its_property(tampering, check, output):
    assert kinds(Implementation(Tampered(**tampering)), CPU) == [("tampered", check, output)]


@pytest.mark.parametrize(("offset", "where"), [(-4, "bytes before y"), (4, "past the end of y")])
def test_a_write_beside_an_output(offset, where):
    def stray(job, _):
        numpy_view(job.y.seen_as(job.y.layout, offset)).flat[0 if offset < 0 else -1] = 0

    (finding,) = Parity([Implementation(Tampered(stray))])(PROBLEM).findings
    assert finding.check == "memory"
    assert where in finding.detail


def test_one_bit_that_changes_from_run_to_run():
    calls = count()

    def jitter(_, y):
        y.view("i4").flat[0] ^= next(calls) % 2

    assert kinds(Implementation(Tampered(jitter))) == [("tampered", "repeat", "y")]
    assert kinds(Implementation(Tampered(jitter), repeatable=False)) == []


def test_a_fault_under_one_plan():
    def with_policy(policy):
        return Tampered(spoil if policy.family == "nchw_multipass" else None)

    implementation = replace(CPU, with_policy=with_policy)
    assert kinds(implementation) == [("cpu", "plan", "y")]
    assert kinds(implementation, problem=replace(PROBLEM, plan=Plan("on_chip"))) == []


def test_a_backward_that_needs_its_own_forward():
    class Reserving(Tampered):
        reserve = ("kept",)

        def forward(self, plan, job):
            super().forward(plan, job)
            plan.temporary(job.x.layout, "kept")

    backend = Reserving(backward=spoil_if(lambda job: not job.reserve))
    assert kinds(CPU, Implementation(backend)) == [("cpu into tampered", "crossed", "dx")]


def test_a_forward_whose_slope_is_not_the_backward():
    problem = replace(PROBLEM, dtype="float64")
    x = problem.case().x

    def steeper(job, y):
        step = numpy_view(job.x) - x
        y += 1e-3 * step * (abs(step).max() < 1e-2)

    found = kinds(Implementation(Tampered(steeper)), problem=problem)
    assert found == [("tampered", "finite differences", "slope")]


class Refusing(CpuBackend):
    name = "refusing"

    def backward(self, plan, job):
        raise BackendError(f"it takes 4 samples, got {job.view.outer}; use another")


def test_a_refusal_is_counted_and_what_was_done_is_judged():
    judge, report = Parity([CPU, Implementation(Refusing(), may_refuse=True)]), Report(seed=0)
    for samples in (5, 6):
        report.add(judge(Problem((samples, 3))))
    assert report.findings == []
    assert "refusing refused 2: it takes 4 samples; use another" in str(report)
    accuracy = report.accuracy["refusing", "float32"]
    assert (accuracy.refused, "y" in accuracy.worst, "dx" in accuracy.worst) == (2, True, False)
    assert kinds(Implementation(Refusing())) == [("refusing", "refusal", "")]


def test_a_fault_of_a_pair_fails_both():
    verdict, report = Parity([CPU, STEPS])(PROBLEM), Report(seed=0)
    verdict.add("cpu into steps", "crossed", "dx", "it is doubled")
    report.add(verdict)
    assert ["FAILED" in line for line in report.summary()[1:]] == [True, True]


def test_a_wider_tolerance_explains_a_loss_and_counts_it():
    def lose_the_mean(job, y):
        y += 1e-4

    lossy, report = Implementation(Tampered(lose_the_mean), "one_pass"), Report(seed=0)
    for offset in (1e2, 1e6):
        report.add(Parity([CPU, lossy])(Problem((6, 1), offset=offset)))
    accuracy = report.accuracy["tampered", "float32"]
    assert (report.findings, accuracy.past_the_bar, accuracy.ill_conditioned) == ([], 2, 1)


@pytest.mark.parametrize("norm", ["batch", "group", "instance"])
def test_replay_without_functions_judges_the_back_ends(monkeypatch, no_plans, norm):
    problem = replace(PROBLEM, norm=norm)
    replay(problem, backends=["cpu"])
    monkeypatch.setattr(CpuBackend, "backward", lambda *_: None)
    forget_plans()
    with pytest.raises(AssertionError, match=r"dx\[0, 0, 0\] is nan") as failure:
        replay(problem, backends=["cpu"])
    with pytest.raises(type(failure.value)):
        exec(failure.value.finding.script, {})


FUSIONS = [(name, False) for name in activations.NAMES]
FUSIONS += [(name, True) for name in (None, "relu", "leaky_relu")]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual"), FUSIONS)
def test_every_property_takes_every_fusion(activation, residual, training):
    fusion = {"activation": activation, "negative_slope": -0.5, "residual": residual}
    problem = Problem((4000, 3, 5), "float64", training=training, **fusion)
    report = Report(seed=0)
    report.add(Parity([CPU, replace(CPU, tolerance="one_pass")])(problem))
    assert report.findings == []
    assert {"finite differences", "direct", "crossed"} <= set(report.coverage["checks"])
    assert ("dresidual" in report.accuracy["cpu", "float64"].worst) == residual
    assert f"fusion: {'residual + ' * residual}{activation or 'identity'} (1)" in str(report)


@pytest.mark.parametrize("tolerance", ["strict", "one_pass"])
def test_a_wrong_dresidual(tolerance):
    backend = Tampered(backward=lambda job, _: spoil(job, numpy_view(job.dresidual)))
    problem = replace(PROBLEM, activation="relu", residual=True)
    found = kinds(Implementation(backend, tolerance), problem=problem)
    assert found == [("tampered", "float64", "dresidual")]


def test_a_looser_implementation_has_a_wider_kink():
    problem = Problem((400, 8, 5), activation="relu", offset=1e5, training=False)
    case = problem.case()
    z, case_bounds = case.forward().z, CaseBounds(case)
    flipped = np.where(abs(z) < 1e-2 * abs(case.weight[:, None]), z <= 0, z > 0)
    dx = (case.dy * flipped * case_bounds.exact.weight * case_bounds.exact.invstd).astype("f")
    assert (
        case_bounds.under("one_pass")["dx"].worst(dx)
        <= 1
        < case_bounds.under("strict")["dx"].worst(dx)
    )
    assert case_bounds.under("one_pass")["dx"].worst(case.dy * np.float32(0)) > 1


def test_another_back_ends_mask_is_a_counted_refusal():
    verdict = Parity([CPU, SIMULATOR])(replace(PROBLEM, activation="relu", residual=True))
    assert verdict.findings == []
    assert set(verdict.refusals) == {"cpu into simulator", "simulator into cpu"}


def test_replay_refuses_a_fusion_that_cannot_be_judged():
    with pytest.raises(ValueError, match="no residual with silu"):
        replay(replace(PROBLEM, activation="silu", residual=True))
    with pytest.raises(ValueError, match="no residual for your norm"):
        replay(replace(PROBLEM, residual=True), lambda x, *_: x)


def test_the_far_side_of_a_wide_kink_may_be_rounded():
    """cuDNN took that side here, and rounding dbias to float16 carried it past the whole of dy."""
    options = {"activation": "relu", "parameter_dtype": "float16", "offset": 1e3, "constant": True}
    case = Problem((2, 1, 111, 48, 1), channel_axis=(1, 2, 3, 4), **options).case()
    case_bounds, channel = CaseBounds(case), (0, 43, 39, 0)
    dbias = case_bounds.under("strict")["dbias"].exact[0].astype(np.float16)
    dbias[channel] = case.dy.sum(axis=0)[channel]
    assert dbias[channel] == 1.45703125
    assert case_bounds.under("strict")["dbias"].worst(dbias) > 1
    assert case_bounds.under("one_pass")["dbias"].worst(dbias) <= 1
