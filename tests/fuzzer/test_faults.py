"""`fuzz` catches broken batch norms, and says what is wrong with them."""

import pickle
from functools import cache
from itertools import islice
from math import prod

import numpy as np
import pytest

from nbnorm.testing import ParityError, Problem, fuzz, reference, replay
from nbnorm.testing.generate.scope import scope_of_a_candidate
from nbnorm.testing.generate.strategies import draw_problems

from ..support import candidates, long_run

BROKEN = {  # its role, the check that fails, on which array, and the diagnosis
    "unbiased_variance": ("forward", "float64", "y", "matches the n-1 variance"),
    "eps_outside_the_root": ("forward", "float64", "y", "eps outside the root"),
    "fixed_eps": ("forward", "float64", "y", "eps of 1e-05, whatever is passed"),
    "eps_of_at_least_1e_5": ("forward", "float64", "y", "eps of 1e-05, whatever is passed"),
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
    "statistics_of_the_first_16384": ("forward", "float64", "y", None),
    "nan_on_a_large_layer": ("forward", "float64", "y", None),
    "doubled_variance_on_a_large_layer": ("forward", "float64", "y", None),
    "merge_overflows_int32": ("forward", "float64", "y", None),
    "tail_of_a_long_plane_unwritten": ("forward", "float64", "y", None),
    "a_grid_row_for_each_sample": ("forward", "float64", "y", None),
    "divides_by_the_weight": ("backward", "float64", "dweight", None),
    "weight_without_its_sign": ("backward", "float64", "dx", None),
    "no_dx_where_dy_is_zero": ("backward", "float64", "dx", None),
    "zero_variance_taken_for_absent": ("inference", "float64", "y", None),
    "swallows_nan": ("forward", "non-finite", "y", None),
    "statistics_kept_by_address": ("forward", "float64", "y", None),
    "sum_never_cleared": ("backward", "float64", "dbias", None),
    "partials_merged_without_their_means": ("forward", "float64", "y", None),
    "dbias_drops_a_partial_warp": ("backward", "float64", "dbias", None),
    "mean_of_squares": ("forward", "float64", "y", "E[x^2] - E[x]^2"),
    "rough_inverse_root": ("forward", "float64", "y", None),
    "half_precision_result": ("forward", "float64", "y", None),
    "raises": ("forward", "error", "", None),
}


SLOW_TO_SHRINK = ("doubled_variance_on_a_large_layer", "nan_on_a_large_layer")


def caught(name, seed=0, **options):
    functions = {"forward": candidates.forward, BROKEN[name][0]: getattr(candidates, name)}
    with pytest.raises(ParityError) as failure:
        fuzz(**functions, seed=seed, **options)
    return failure.value


@cache
def drawn(seed, modes):
    return list(islice(draw_problems(scope_of_a_candidate(modes), seed), 200))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_batch_norm_is_caught_under_every_seed(name):
    """To save time, each seed's problems are drawn once, and the first fault ends the run."""
    role = BROKEN[name][0]
    functions = {role: getattr(candidates, name)}
    for seed in range(10 if long_run() else 3):
        with pytest.raises(ParityError) as failure:  # noqa: PT012
            for problem in drawn(seed, (role != "inference",)):
                replay(problem, **functions)
        assert failure.value.finding.contestant == role


@pytest.mark.parametrize("name", [name for name in BROKEN if name not in SLOW_TO_SHRINK])
def test_a_fault_is_shrunk_and_named(name):
    finding, (*kind, diagnosis) = caught(name).finding, BROKEN[name]
    assert finding.kind == tuple(kind)
    if diagnosis:
        assert diagnosis in finding.diagnosis
        assert prod(finding.problem.shape) <= 64
    else:
        assert "whatever is passed" not in str(finding)


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (Problem((32, 2, 112, 112), offset=100), "nan_on_a_large_layer"),
        (Problem((32, 2, 56, 56)), "statistics_of_the_first_16384"),
        (Problem((128, 1, 112, 112)), "doubled_variance_on_a_large_layer"),
    ],
    ids=str,
)
def test_nonsense_on_a_layer_of_real_size(problem, name):
    assert replay(problem, candidates.forward).accuracy["forward", "float32"].problems == 1
    with pytest.raises(ParityError, match="fails the float64 check"):
        replay(problem, getattr(candidates, name))


@pytest.mark.parametrize("seed", range(10 if long_run() else 1))
def test_a_diffusion_models_group_norm_is_drawn(seed):
    problems = islice(draw_problems(scope_of_a_candidate([True], norm="group"), seed), 200)
    assert (320, 32) in {(problem.shape[1], problem.num_groups) for problem in problems}


def test_a_doubled_variance_is_no_loss_of_precision():
    with pytest.raises(ParityError):
        replay(
            Problem((128, 1, 112, 112)),
            candidates.doubled_variance_on_a_large_layer,
            tolerance="one_pass",
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_two_lesser_faults_do_not_make_a_real_one():
    def forward(*arguments):
        return np.fmax(candidates.mean_of_squares(*arguments), 0)

    with pytest.raises(ParityError) as failure:
        replay(Problem((50, 3), activation="relu", offset=1e3, non_finite="nan_in_x"), forward)
    assert failure.value.finding.passes_under == "one_pass"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_backward_that_multiplies_by_the_mask_is_caught():
    def backward_by(masking):
        def forward(x, weight, bias, eps):
            return reference.forward(x, weight, bias, eps=eps, activation="relu").y

        def backward(dy, x, weight, bias, eps):
            exact = reference.forward(x, weight, bias, eps=eps)
            gradients = reference.backward(masking(dy, exact.y > 0), exact)
            return gradients.dx, gradients.dweight, gradients.dbias

        return forward, backward

    options = {"activation": "relu", "seed": 0, "max_size": 500, "examples": 100}
    assert fuzz(*backward_by(lambda dy, on: np.where(on, dy, 0)), **options).examples == 100
    with pytest.raises(ParityError, match="non_finite=False") as failure:
        fuzz(*backward_by(np.multiply), **options)
    assert failure.value.finding.problem.non_finite.endswith("_in_dy")


def test_a_real_fault_is_reported_before_a_loss_of_precision():
    def forward(x, weight, bias, eps):
        y = candidates.mean_of_squares(x, weight, bias, eps)
        return y * (2 if candidates.count(x) > 400_000 else 1)

    with pytest.raises(ParityError) as failure:
        fuzz(forward, seed=0)
    assert failure.value.finding.passes_under is None
    assert failure.value.finding.problem.count > 400_000


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("mean_of_squares", "tolerance", "one_pass"), ("swallows_nan", "non_finite", False)],
)
def test_a_lesser_fault_names_the_option_that_allows_it(name, option, value):
    small = {"max_size": 500, "examples": 100}
    error = caught(name, **small)
    assert f"{option}={value!r}" in str(error)
    assert "no graver fault" in error.__notes__[0]
    assert fuzz(getattr(candidates, name), seed=0, **small, **{option: value}).examples == 100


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
