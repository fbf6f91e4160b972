"""`fuzz` and `replay`: what they can be told, and what they report."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import nbnorm
from nbnorm.testing import ParityError, Problem, fuzz, fuzzer, replay

from ..support import DTYPES, candidates, python
from ..support.candidates import HONEST, nbnorm_backward, nbnorm_forward

BOTH_LAYOUTS = ("channels_first", "channels_last")
SMALL = {"max_size": 2000, "examples": 50, "seed": 0}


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
        fuzz(candidates.forward, strict=True, **SMALL)
    assert "tolerance='strict'" in failure.value.finding.script
    assert fuzz(nbnorm_forward, nbnorm_backward, strict=True, examples=60, seed=0).examples == 60


@pytest.mark.gpu
def test_functions_of_cupy_arrays():
    options = {"device": "cuda", "layouts": BOTH_LAYOUTS, "examples": 40, "seed": 0}
    assert fuzz(nbnorm_forward, nbnorm_backward, strict=True, **options).examples == 40
    with pytest.raises(ParityError, match="n-1 variance"):
        fuzz(lambda x, w, b, eps: nbnorm.batch_norm(x, w, b, eps=eps, ddof=1)[0], **options)


def test_what_is_drawn_can_be_fixed():
    seen = set()

    def forward(x, weight, bias, eps):
        seen.add((x.shape, eps))
        return candidates.unbiased_variance(x, weight, bias, eps)

    shapes = [(8, 4, 3), (64, 4)]
    assert fuzz(forward, ddof=1, shapes=shapes, eps=1e-3, examples=90, seed=0).examples == 90
    with pytest.raises(ParityError, match="n-1 variance"):
        fuzz(forward, shapes=shapes, eps=1e-3, seed=0)
    assert seen == {(shape, 1e-3) for shape in shapes}
    seen.clear()
    fuzz(forward, ddof=1, shapes=st.tuples(st.just(5), st.integers(1, 3)), eps=(0.1, 0.2), **SMALL)
    assert seen == {((5, channels), eps) for channels in (1, 2, 3) for eps in (0.1, 0.2)}


def test_a_strategy_may_reject_most_shapes_and_draw_some_that_no_norm_takes():
    rare = st.tuples(st.integers(1, 3), st.integers(1, 99)).filter(lambda shape: shape[1] % 32 == 0)
    assert fuzz(candidates.forward, shapes=rare, examples=10, seed=0).examples == 10
    with pytest.raises(ValueError, match="shapes must be a strategy that gives"):
        fuzz(candidates.forward, shapes=st.just((1, 3)))


def test_to_raise_at_a_nan_is_a_counted_skip():
    report = fuzz(lambda x, *rest: candidates.forward(np.asarray_chkfinite(x), *rest), **SMALL)
    assert list(report.refusals["forward"]) == ["ValueError, given a NaN or an infinity"]


def refuse():
    raise NotImplementedError("odd channels")


@pytest.mark.parametrize(
    ("skip", "reason"), [(refuse, "odd channels"), (lambda: assume(False), "an assumption failed")]
)
def test_a_skip_is_counted_and_nothing_but_skips_fails(skip, reason):
    def forward(x, *rest):
        return skip() if x.shape[1] % 2 else candidates.forward(x, *rest)

    report = fuzz(forward, **SMALL)
    skipped = report.refusals["forward"][reason]
    assert 0 < skipped < 50
    assert f"Judged {50 - skipped}, " in str(report)
    assert f"skipped {skipped}." in str(report)
    with pytest.raises(ParityError, match=f"skipped all of 50 problems: {reason}"):
        fuzz(lambda *_: skip(), **SMALL)
    with pytest.raises(ParityError, match="skipped all of 1"):
        replay(Problem((4, 3)), forward)


def test_what_the_tolerance_cannot_judge_is_counted():
    report = replay(Problem((64, 3), offset=1e6), candidates.mean_of_squares, tolerance="one_pass")
    assert "Judged 1, 1 of them only in part" in str(report)
    assert "Judged 1, 0 of them" in str(replay(Problem((64, 3)), candidates.forward))


def test_inference_alone():
    report = fuzz(inference=candidates.inference, **SMALL)
    assert report.coverage["mode"] == {"inference": 50}
    with pytest.raises(TypeError, match="forward must be a function unless another is given"):
        fuzz()


def test_a_fused_activation():
    def forward(x, weight, bias, eps):
        return np.maximum(candidates.forward(x, weight, bias, eps), 0)

    def backward(dy, x, weight, bias, eps):
        dz = np.where(forward(x, weight, bias, eps) > 0, dy, 0)
        return candidates.backward(dz, x, weight, eps)

    assert fuzz(forward, backward, activation="relu", **SMALL).examples == 50
    with pytest.raises(ParityError, match="matches no activation"):
        fuzz(candidates.forward, activation="relu", **SMALL)
    with pytest.raises(ParityError, match="backward fails"):
        fuzz(None, lambda dy, x, w, _, eps: candidates.backward(dy, x, w, eps), activation="relu")


def test_saved_statistics_are_judged_and_passed_on():
    def forward(x, weight, bias, eps):
        mean, var = candidates.moments(x)
        return candidates.forward(x, weight, bias, eps), mean, var

    def backward(dy, x, weight, mean, var, eps):
        assert np.array_equal([mean, var], candidates.moments(x), equal_nan=True)
        return candidates.backward(dy, x, weight, eps)

    report = fuzz(forward, backward, saved=("mean", "var"), **SMALL)
    assert {"mean", "var"} <= set(report.accuracy["forward", "float32"].worst)
    with pytest.raises(ParityError, match="invstd matches the variance, not") as failure:
        fuzz(forward, saved=("mean", "invstd"), **SMALL)
    assert "saved=('mean', 'invstd')" in failure.value.finding.script


def test_group_and_instance_norm(torch):
    group_norm, options = torch.nn.functional.group_norm, {"arrays": "torch", **SMALL}

    def instance_norm(x, weight, bias, eps):
        return group_norm(x, x.shape[1], weight, bias, eps)

    assert fuzz(group_norm, norm="group", **options).examples == 50
    assert fuzz(instance_norm, norm="instance", **options).examples == 50
    with pytest.raises(ParityError, match="norm='group'"):
        fuzz(lambda x, _, *rest: group_norm(x, 1, *rest), norm="group", **options)
    with pytest.raises(ParityError, match="norm='instance'"):
        fuzz(candidates.forward, norm="instance", **SMALL)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("arrays", "kind"), [("torch", "Tensor"), ("jax", "Array")])
def test_another_librarys_arrays(arrays, kind, dtype):
    library = pytest.importorskip(arrays)

    def inference(x, weight, bias, mean, var, eps):
        assert isinstance(x, getattr(library, kind))
        assert str(x.dtype).endswith(dtype)
        return (x - mean) / (var + eps) ** 0.5 * weight + bias

    options = {"arrays": arrays, "dtypes": (dtype,), "shapes": [(9, 4)], **SMALL}
    assert fuzz(inference=inference, **options).examples == 50
    with pytest.raises(ParityError, match=f"arrays='{arrays}'"):
        fuzz(inference=lambda *arguments: -inference(*arguments), **options)


def test_a_write_through_a_torch_tensor_is_seen(torch):
    def forward(x, weight, bias, eps):
        return x.copy_(torch.nn.functional.batch_norm(x, None, None, weight, bias, True, 0, eps))

    with pytest.raises(ParityError, match="fails the memory check"):
        replay(Problem((4, 3)), forward, arrays="torch")


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x, weight, bias: x, r"it must take \(x, weight, bias, eps\)"),
        (lambda x, *_: (x, x, x), "saved= names the statistics"),
    ],
)
def test_a_mistake_in_the_interface_is_not_shrunk(forward, cause):
    with pytest.raises(ParityError, match=cause) as failure:
        fuzz(forward, seed=0)
    assert (failure.value.finding.check, failure.value.finding.first_seen) == ("interface", None)
    assert failure.value.__notes__[0].startswith("1 problems")


def test_a_long_run_shows_progress_and_keeps_to_its_time(monkeypatch, capsys):
    monkeypatch.setattr(fuzzer, "time", SimpleNamespace(monotonic=count().__next__))
    assert fuzz(candidates.forward, time_limit=15, **SMALL).examples == 16
    assert capsys.readouterr() == ("", "nbnorm fuzz: 11 of 50 problems in 11 s\n")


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
        ({"forward": "cpu"}, TypeError),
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
        ({"norm": "layer"}, ValueError),
        ({"num_groups": 2}, ValueError),
        ({"activation": "tanh"}, ValueError),
        ({"saved": "mean"}, TypeError),
        ({"arrays": "numpy"}, ValueError),
        ({"tolerance": 1e-3}, ValueError),
        ({"tolerance": "one_pass", "strict": True}, ValueError),
        ({"shapes": []}, TypeError),
        ({"shapes": [(1, 3)]}, ValueError),
        ({"shapes": [(4,)]}, ValueError),
        ({"eps": -1}, ValueError),
        ({"eps": ()}, ValueError),
        ({"time_limit": -1}, ValueError),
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
