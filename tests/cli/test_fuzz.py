import json
import os
import signal
import subprocess
import sys
import time
from itertools import count
from types import SimpleNamespace

import pytest

from nbnorm.cli import main
from nbnorm.cli import terminal as interrupts
from nbnorm.cli.fuzz import campaign
from nbnorm.testing import ParityError, Problem

from ..support import ROOT

SMALL = "--seed 1 --max-size 300"


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def run(arguments):
    return main(["fuzz", *f"{SMALL} {arguments}".replace("@", "tests.support.candidates:").split()])


def as_json(capfd, arguments):
    status = run(f"--json {arguments}")
    return status, json.loads(capfd.readouterr().out)


def test_with_no_target_it_judges_every_back_end(capfd):
    status, report = as_json(capfd, "--examples 12 --dtype float32")
    assert (status, report["ok"], report["examples"], report["stopped_by"]) == (0, True, 12, None)
    judged = {row["on"] for row in report["accuracy"]} | set(report["missing"])
    assert judged >= {"cuda", "cudnn", "cudnn-graph", "cpu", "plain", "steps"}
    (cpu,) = (row for row in report["accuracy"] if row["on"] == "cpu")
    assert cpu["problems"] == 12
    assert 0 < cpu["worst"]["y"] < 1
    assert any(line.startswith("| cpu ") for line in report["table"])


def test_an_honest_target_passes_and_its_chatter_stays_out_of_the_results(capfd):
    assert run("@chatters --backward @backward --inference @inference --update @update -v") == 0
    out, err = capfd.readouterr()
    for expected in ("No disagreement in 200 problems", "mode: training (", "| backward "):
        assert expected in out
    assert "from C" not in out
    assert "from Python" not in out
    assert "from C" in err
    assert "200/200" in err


def test_it_goes_on_after_a_fault_and_the_jobs_change_nothing(capfd):
    target = "@unbiased_variance --backward @swapped_gradients --examples 40"
    (status, report), (_, parallel) = (as_json(capfd, f"{target} --jobs {n}") for n in (1, 2))
    assert (status, report["ok"], report["examples"]) == (1, False, 40)
    assert report | {"seconds": 0} == parallel | {"seconds": 0}
    findings = {(found["contestant"], found["output"]): found for found in report["findings"]}
    forward, backward = findings["forward", "y"], findings["backward", "dweight"]
    assert forward["problem"] == "Problem(shape=(2, 1))"
    assert forward["occurrences"] > 20
    assert "n-1 variance" in forward["diagnosis"]
    assert "swapped" in backward["diagnosis"]
    with pytest.raises(ParityError, match="n-1 variance"):
        exec(forward["script"], {})


@pytest.mark.parametrize(
    "arguments",
    [
        "@unbiased_variance --ddof 1 --rank 4",
        "@fixed_eps --eps 1e-5 --shape 8,3,5",
        "@mean_of_squares --tolerance one-pass",
        "@swallows_nan --finite",
        "--inference @inference",
    ],
)
def test_what_is_declared_passes_and_the_verdict_comes_first(capfd, arguments):
    assert run(f"{arguments} --examples 40") == 0
    verdict, line, _ = capfd.readouterr().out.splitlines()
    assert verdict == "No disagreement in 40 problems from seed 1."
    assert ": passed. Judged 40, " in line


def test_a_run_that_judged_nothing_fails(capfd):
    assert run("@refuses --examples 3") == 1
    assert "it skipped all of 3 problems: not yet" in capfd.readouterr().out


def test_a_process_that_dies_is_reported_with_its_case(capfd):
    status, report = as_json(capfd, "@forward --backward @killed")
    (finding,) = report["findings"]
    assert (status, finding["contestant"], finding["check"]) == (1, "backward", "crash")
    assert (finding["occurrences"], report["stopped_by"]) == (3, "too many crashes")
    assert "SIGKILL" in finding["detail"]
    assert eval(finding["problem"], {"Problem": Problem}).shape[0] > 4


def test_a_crash_keeps_the_faults_found_before_it(capfd):
    assert run("@unbiased_variance --backward @killed --shape 5,2 --examples 1") == 1
    out = capfd.readouterr().out
    assert "forward: FAILED" in out
    assert "backward: FAILED" in out


def test_a_hang_is_reported(capfd):
    assert run("@hangs --timeout 1 --examples 1") == 1
    out = capfd.readouterr().out
    assert "gave no answer in 1 s" in out
    assert "import hangs as forward" in out


def test_a_run_that_is_cut_short_says_so(capfd, monkeypatch):
    monkeypatch.setattr(campaign, "time", SimpleNamespace(monotonic=count().__next__))
    monkeypatch.setattr(campaign, "BACKLOG", 0)
    status, report = as_json(capfd, "@forward --time-limit 20")
    assert (status, report["stopped_by"]) == (0, "the time limit")
    assert 0 < report["examples"] < 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("no_such_module:forward", "No module named 'no_such_module'"),
        ("@absent", "has no attribute 'absent'"),
        ("@HONEST", "must be a function, got dict"),
        ("--num-groups 2", "num_groups must go with norm='group'"),
        ("@forward --num-groups 2", "num_groups must go with norm='group'"),
        ("--backward @backward --saved mean", "saved must go with a forward"),
        ("@forward --shape 1,4", "shapes must each have more than one value"),
        ("--running-ddof 0", "--running-ddof goes with a forward"),
        ("@forward --backend cpu", "--backend picks among nbnorm's own"),
        ("@forward --device cuda", "CuPy"),
        ("--backend cuda", "cuda is missing"),
    ],
)
def test_what_cannot_be_carried_out_is_named(capfd, monkeypatch, arguments, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run(arguments) == 2
    err = capfd.readouterr().err
    assert cause in err
    assert "Traceback" not in err


def test_a_module_that_ends_its_process_on_import(capfd, tmp_path, monkeypatch):
    (tmp_path / "quitter.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    assert run("quitter:forward") == 2
    assert "exited with status 7 before its first problem" in capfd.readouterr().err


@pytest.mark.parametrize("arguments", ["forward.py", "--examples 0", "--jobs x", "--seed -1"])
def test_bad_flags(capfd, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(arguments)
    assert "must be" in capfd.readouterr().err


PRESSES_CTRL_C = """
import itertools, os, signal, threading
from tests.support.candidates import unbiased_variance
calls = itertools.count(1)

def forward(*arguments):
    if next(calls) == {call}:
        os.killpg(0, signal.SIGINT)  # as a terminal does
        threading.Event().wait()
    return unbiased_variance(*arguments)
"""


def interrupted(folder, call, arguments):
    (folder / "target.py").write_text(PRESSES_CTRL_C.format(call=call))
    done = subprocess.run(
        [sys.executable, "-m", "nbnorm", "fuzz", "target:forward", *f"{SMALL} {arguments}".split()],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 130, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_ctrl_c_in_a_callback_of_the_garbage_collector_is_raised_again():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def work():
        Interrupted()
        for _ in range(3000):
            time.sleep(0.01)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.ctrl_c_is_never_lost():
            work()
    finally:
        signal.signal(signal.SIGINT, handler)


def test_ctrl_c_prints_the_seed_and_what_was_found(tmp_path):
    out = interrupted(tmp_path, 60, "--examples 200")
    for expected in ("from seed 1", "n-1 variance", "cut short by Ctrl-C"):
        assert expected in out


@pytest.mark.parametrize(("call", "examples"), [(1, 0), (12, 5)], ids=["at once", "shrinking"])
def test_ctrl_c_leaves_whole_json(tmp_path, call, examples):
    report = json.loads(interrupted(tmp_path, call, "--examples 5 --json"))
    assert (report["seed"], report["examples"], report["stopped_by"]) == (1, examples, "Ctrl-C")
    assert bool(report["findings"]) == bool(examples)
    assert all(found["script"] for found in report["findings"])


def test_with_no_target_it_judges_another_norm(capfd):
    status, report = as_json(capfd, "--examples 6 --dtype float32 --norm group")
    assert (status, report["ok"]) == (0, True)
    assert [row["problems"] for row in report["accuracy"] if row["on"] == "cpu"] == [6]
