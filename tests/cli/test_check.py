"""`nbnorm check`: its verdict, `--backend`, a user's own functions, and grading in blocks."""

import json
import tracemalloc

import pytest

from nbnorm.cli import main
from nbnorm.cli.check import grading
from nbnorm.cli.info import missing_backends
from nbnorm.testing.oracle.cases import Case

from ..support import ROOT, python, varied, worst_shares


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def check(arguments):
    words = f"check --shape 4,6,5 {arguments}".replace("@", "tests.support.candidates:")
    return main(words.split())


def test_the_verdict_comes_first_and_the_rows_on_request(capsys):
    assert check("--backend cpu") == 0
    out = capsys.readouterr().out
    verdict, line, *_ = out.splitlines()
    assert verdict == "Passed: 2 of 2 runs of nbnorm's kernels are within the tolerance."
    assert line.startswith("  cpu: 2 ok; y error ")
    assert "steps" not in out
    assert "4x6x5" not in out
    assert check("--backend cpu --verbose") == 0
    assert capsys.readouterr().out.count("4x6x5") == 2


@pytest.mark.parametrize("norm", ["group --num-groups 3", "instance"])
def test_the_other_norms_run_on_the_back_ends_that_have_them(capsys, norm):
    assert check(f"--norm {norm} --json") == 0
    report = json.loads(capsys.readouterr().out)
    takers = {"cpu", "cuda"} | ({"cudnn"} if norm == "instance" else set())
    assert {row["backend"] for row in report["results"]} == takers - missing_backends().keys()
    assert all(row["status"] == "ok" and row["backward_us"] for row in report["results"])
    assert check(f"--norm {norm} --backend steps") == 2
    assert "the cuda or the cpu back end" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--norm group --num-groups 4", "training needs"),
        ("--num-groups 2", "--num-groups goes with --norm group"),
        ("--norm instance --shape 4,6", "training needs"),
    ],
)
def test_a_shape_that_the_norm_cannot_take(capsys, arguments, message):
    assert check(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_back_end_that_was_asked_for_must_be_there(capsys, monkeypatch):
    facts = {"missing": {"cuda": "no card", "cudnn": "no card", "plain": "no card"}}
    monkeypatch.setattr("nbnorm.cli.check.command.gather", lambda: facts)
    assert check("--backend cudnn") == 2
    assert "cudnn is missing: no card" in capsys.readouterr().err


def yours(capsys, arguments):
    status = check(f"--json --backend cpu {arguments}")
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] == (status == 0)
    _, row = report["results"]
    return status, row


def test_your_functions_get_their_errors_and_times_beside_the_floor(capsys):
    status, row = yours(capsys, "@forward --backward @backward")
    assert (status, row["backend"], row["status"]) == (0, "yours", "ok")
    assert 0 < min(row["error"].values()) <= max(row["error"].values()) < 1e-5
    assert row["share_of_bar"].keys() == {"y", "dx", "dweight", "dbias"}
    assert min(row["forward_us"], row["backward_us"], *row["floor_us"].values()) > 0


@pytest.mark.gpu
def test_your_functions_on_the_gpu(capsys):
    status, row = yours(capsys, "tests.support.candidates:nbnorm_forward --device cuda")
    assert (status, row["status"]) == (0, "ok")
    assert min(row["forward_us"], *row["floor_us"].values()) > 0


@pytest.mark.parametrize(
    ("arguments", "state", "reason"),
    [
        ("@unbiased_variance", "wrong", "y"),
        ("@forward --backward @swapped_gradients", "wrong", "dweight, dbias"),
        ("@moments", "wrong", "it must take (x, weight, bias, eps)"),
        ("@refuses", "refused", "not yet"),
        ("@unbiased_variance --backward @refuses", "wrong", "y"),
        ("@exits", "wrong", "SystemExit"),
    ],
)
def test_your_functions_can_fail_it(capsys, arguments, state, reason):
    status, row = yours(capsys, arguments)
    assert (status, row["status"]) == (1, state)
    assert reason in row["reason"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--device cuda", "--device goes with a forward"), ("@absent", "has no attribute 'absent'")],
)
def test_what_cannot_be_carried_out_is_named(capsys, arguments, cause):
    assert check(arguments) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("groups", [None, 67])
def test_blocks_give_the_grade_of_the_whole_in_less_memory_than_x(monkeypatch, groups):
    monkeypatch.setattr(grading, "BLOCK", 2000)
    monkeypatch.setattr(grading, "thread_count", lambda: 2)
    case = Case.around(varied((8, 201, 125)), num_groups=groups)
    results = case.run("cpu", True)
    results["dx"][3, -1, 7] += 1
    tracemalloc.start()
    grade = grading.grade(case, results)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grade.off == ["dx"]
    assert grade.shares == pytest.approx(worst_shares(case.bars(), results), rel=1e-3)
    assert peak < case.x.nbytes


@pytest.mark.cudnn
def test_depthwise(capfd):
    assert main(["check", "--depthwise", "--shape", "4,16,9,12", "--json"]) == 0
    rows = json.loads(capfd.readouterr().out)["results"]
    assert [row["convolution"] for row in rows[::2]] == ["3x3/1", "3x3/2", "5x5/1", "5x5/2"]
    assert {row["backend"] for row in rows if "dfilters" in row["share_of_bar"]} == {
        "cuda",
        "cudnn",
    }


@pytest.mark.parametrize("command", ["check", "fuzz"])
def test_depthwise_needs_a_gpu(command):
    done = python("-m", "nbnorm", command, "--depthwise", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "GPU" in done.stderr
