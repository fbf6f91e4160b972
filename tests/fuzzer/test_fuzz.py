"""`nbnorm.testing.fuzz` catches broken batch norms, and passes honest ones."""

import pickle
from math import prod

import numpy as np
import pytest

import nbnorm
from nbnorm.testing import ParityError, Problem, fuzz, replay

from ..support import DTYPES, candidates, python
from ..support.candidates import HONEST

BOTH_LAYOUTS = ("channels_first", "channels_last")
BROKEN = {  # its role, the check that fails, on which array, and the diagnosis
    "unbiased_variance": ("forward", "float64", "y", "matches the n-1 variance"),
    "eps_outside_the_root": ("forward", "float64", "y", "eps outside the root"),
    "fixed_eps": ("forward", "float64", "y", "eps of 1e-05, whatever is passed"),
    "no_variance_term": ("backward", "float64", "dx", "without the variance's term"),
    "swapped_gradients": ("backward", "float64", "dweight", "swapped"),
    "biased_running_variance": ("update", "float64", "running_var", "the n variance"),
    "momentum_of_the_old": ("update", "float64", "running_mean", "weights the old value"),
    "inference_by_the_batch": ("inference", "float64", "y", "the batch's statistics"),
    "channels_wrap_at_256": ("forward", "float64", "y", None),
    "ragged_tail_unwritten": ("forward", "float64", "y", None),
    "square_planes_only": ("forward", "float64", "y", None),
    "writes_past_the_end": ("forward", "memory", "bias", None),
    "reads_past_the_end": ("forward", "float64", "y", None),
    "overwrites_dy": ("backward", "memory", "dy", None),
    "statistics_of_the_first_8192": ("forward", "float64", "y", None),
    "partials_merged_without_their_means": ("forward", "float64", "y", None),
    "dbias_drops_a_partial_warp": ("backward", "float64", "dbias", None),
    "mean_of_squares": ("forward", "float64", "y", "E[x^2] - E[x]^2"),
    "rough_inverse_root": ("forward", "float64", "y", None),
    "half_precision_result": ("forward", "float64", "y", None),
    "raises": ("forward", "error", "", None),
}


def caught(name, seed=0, **options):
    functions = {"forward": candidates.forward, BROKEN[name][0]: getattr(candidates, name)}
    with pytest.raises(ParityError) as failure:
        fuzz(**functions, seed=seed, **options)
    return failure.value


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_batch_norm_is_caught(name, seed):
    finding, (*kind, diagnosis) = caught(name, seed).finding, BROKEN[name]
    assert finding.kind == tuple(kind)
    if diagnosis:
        assert diagnosis in finding.diagnosis
        assert prod(finding.problem.shape) <= 64
    else:
        assert "whatever is passed" not in str(finding)


def test_the_error_has_the_smallest_case_the_place_and_a_script():
    error = caught("channels_wrap_at_256")
    finding = error.finding
    assert finding.problem == Problem((2, 257))
    assert finding.index[1] == 256
    assert finding.diagnosis is None
    for expected in ("Problem(shape=(2, 257))", "2 of 514 are off", "[0:2, 256:257]", "replay("):
        assert expected in str(error)
    assert "seed=0" in error.__notes__[0]
    assert pickle.loads(pickle.dumps(error)).finding == finding
    with pytest.raises(ParityError) as again:
        exec(finding.script, {})
    assert again.value.finding.detail == finding.detail


def test_a_fault_that_never_comes_back_is_still_reported():
    calls = []

    def forward(*arguments):
        calls.append(None)
        return candidates.forward(*arguments) + (len(calls) == 1)

    with pytest.raises(ParityError, match="Define forward here") as failure:
        fuzz(forward, seed=0)
    assert failure.value.finding.problem == failure.value.finding.first_seen


def test_shrinking_keeps_to_what_was_asked_for():
    asked = {"dtypes": ("float64",), "layouts": ("channels_last",), "ranks": (4,)}
    problem = caught("unbiased_variance", **asked).finding.problem
    assert (problem.dtype, problem.layout, len(problem.shape)) == ("float64", "channels_last", 4)


@pytest.mark.filterwarnings("ignore:overflow")  # dx may not fit in float16
def test_an_honest_batch_norm_passes_and_is_told_what_was_covered():
    report = fuzz(**HONEST, dtypes=DTYPES, layouts=BOTH_LAYOUTS, seed=0)
    assert report.examples == 200
    assert set(report.coverage["checks"]) == set(HONEST)
    assert set(report.coverage["dtype"]) == set(DTYPES)
    assert report.coverage["elements"]["over 65536"] > 0
    assert "200 problems from seed 0" in str(report)


def test_another_convention_can_be_declared():
    functions = {"forward": candidates.unbiased_variance}
    functions["update"] = candidates.biased_running_variance
    assert fuzz(**functions, ddof=1, running_ddof=0, examples=30, seed=0).examples == 30


def test_the_strict_tolerance_fails_plain_float32_and_passes_nbnorm():
    with pytest.raises(ParityError, match="only the strict tolerance forbids") as failure:
        fuzz(candidates.forward, strict=True, seed=0)
    assert "strict=True" in failure.value.finding.script
    assert fuzz(nbnorm_forward, nbnorm_backward, strict=True, examples=60, seed=0).examples == 60


def nbnorm_forward(x, weight, bias, eps):
    return nbnorm.batch_norm(x, weight, bias, eps=eps)[0]


def nbnorm_backward(dy, x, weight, eps):
    grads = nbnorm.batch_norm_backward(dy, nbnorm.batch_norm(x, weight, weight, eps=eps)[1])
    return grads.dx, grads.dweight, grads.dbias


@pytest.mark.gpu
def test_functions_of_cupy_arrays():
    options = {"device": "cuda", "layouts": BOTH_LAYOUTS, "examples": 40, "seed": 0}
    assert fuzz(nbnorm_forward, nbnorm_backward, strict=True, **options).examples == 40
    with pytest.raises(ParityError, match="n-1 variance"):
        fuzz(lambda x, w, b, eps: nbnorm.batch_norm(x, w, b, eps=eps, ddof=1)[0], **options)


@pytest.fixture
def pytorch(torch):
    def normalize(x, weight, bias, mean=None, var=None, **options):
        arrays = [a if a is None else torch.as_tensor(a) for a in (x, mean, var, weight, bias)]
        return torch.nn.functional.batch_norm(*arrays, **options)

    def backward(dy, x, weight, eps):
        leaves = [torch.tensor(a, requires_grad=True) for a in (x, weight, weight)]
        y = normalize(*leaves, training=True, eps=eps)
        return torch.autograd.grad(y, leaves, torch.as_tensor(dy))

    def update(x, mean, var, momentum):
        normalize(x, None, None, mean, var, training=True, momentum=momentum)
        return mean, var

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # its longest sums, and so its worst errors
    yield {
        "forward": lambda x, weight, bias, eps: normalize(x, weight, bias, training=True, eps=eps),
        "backward": backward,
        "inference": lambda *arguments: normalize(*arguments[:-1], eps=arguments[-1]),
        "update": update,
    }
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm_on_pytorch(pytorch, seed):
    assert fuzz(**pytorch, layouts=BOTH_LAYOUTS, seed=seed).examples == 200


def test_a_seed_fixes_the_problems():
    def inputs(seed):
        seen = []

        def forward(x, *rest):
            seen.append(x.tobytes())
            return candidates.forward(x, *rest)

        return fuzz(forward, examples=20, max_size=100, seed=seed).seed, seen

    seed, first = inputs(None)
    assert inputs(seed)[1] == first != inputs(seed + 1)[1]


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({"forward": lambda *_: None}, "y must be an array, got NoneType"),
        ({"forward": lambda x, *_: (x, x)}, "y must be an array, got tuple"),
        ({"forward": lambda x, *_: x.T}, r"y must have shape \(4, 3\), got \(3, 4\)"),
        ({"forward": lambda x, *_: x > 0}, "y must hold floats, got bool"),
        ({"backward": lambda dy, *_: dy}, r"must return \(dx, dweight, dbias\), got ndarray"),
        ({"update": lambda x, *_: (x, x)}, r"running_mean must have shape \(3,\)"),
    ],
)
def test_a_malformed_result_is_named(functions, cause):
    with pytest.raises(ParityError, match=cause):
        replay(Problem((4, 3)), **HONEST | functions)


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"forward": None}, TypeError),
        ({"backward": np.ones(2)}, TypeError),
        ({"device": "gpu"}, ValueError),
        ({"dtypes": "float32"}, TypeError),
        ({"dtypes": ("int8",)}, ValueError),
        ({"layouts": ()}, ValueError),
        ({"ranks": (1,)}, ValueError),
        ({"max_size": 1}, ValueError),
        ({"examples": 0}, ValueError),
        ({"seed": 1.5}, TypeError),
        ({"ddof": 2}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments, kind):
    with pytest.raises(kind, match=f"^{next(iter(arguments))} must"):
        fuzz(**HONEST | arguments)


def test_replay_does_not_pass_what_it_cannot_judge():
    with pytest.raises(ValueError, match="inference must be given"):
        replay(Problem((4, 3), training=False), candidates.forward)
    with pytest.raises(ValueError, match="backends must be some of"):
        replay(Problem((4, 3)), backends=["tpu"])
    with pytest.raises(ValueError, match="more than one value"):
        replay(Problem((1, 3)), candidates.forward)


def test_the_other_commands_do_not_import_hypothesis():
    script = "import sys, nbnorm.cli, nbnorm.testing; sys.exit('hypothesis' in sys.modules)"
    assert python("-c", script).returncode == 0
