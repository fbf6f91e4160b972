"""`fuzz_kernels` and the two commands, on changed copies of `kernels/plain.py`."""

import json
import os
import subprocess
import sys

import pytest

from nbnorm.cli import main
from nbnorm.cli.check.kernels import Row, table
from nbnorm.testing import KernelProblem, ParityError, fuzz_kernels, replay_kernel
from nbnorm.testing.plain import fuzzer
from nbnorm.testing.plain.source import PARAMETERS

from ..support import ROOT, long_run, python
from ..support.planted_kernels import FAULTS, MEAN, PLAIN, RIGHT, TREE, Change

HEAD = "import numpy as np\nfrom numba import cuda\n"
PER_ELEMENT = f"""{HEAD}
@cuda.jit
def add_bias_kernel(x, biases):
    i, f, b = cuda.grid(3)
    staged = cuda.shared.array(0, x.dtype)
    if cuda.threadIdx.x == 0:
        staged[0] = biases[f]
    cuda.syncthreads()
    if i < x.shape[2]:
        x[b, f, i] += staged[0]

LAUNCHES = {{"add_bias_kernel": lambda b, f, spatial: ((-(-spatial // 8), f, b), 8, 8)}}
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes mine.py in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    return (tmp_path / "mine.py").write_text


def add_bias(*body):
    lines = "".join(f"    {line}\n" for line in body)
    return f"{HEAD}@cuda.jit\ndef add_bias_kernel(x, biases):\n{lines}"


def finding_in(file="mine.py", **options):
    with pytest.raises(ParityError) as failure:
        fuzz_kernels(file, seed=0, **options)
    return failure.value.finding


def test_each_planted_fault_is_found_and_no_right_change_is(tmp_path):
    seeds, examples = (10, 200) if long_run() else (1, 25)
    call = f"import {Change.__module__} as m; m.simulate({str(tmp_path)!r}, {seeds}, {examples})"
    environment = os.environ | fuzzer.ENVIRONMENTS["simulator"]
    output = subprocess.check_output([sys.executable, "-c", call], cwd=ROOT, env=environment)
    found = json.loads(output)
    for name, change in (FAULTS | RIGHT).items():
        assert len(found[name]) == seeds
        assert {*found[name]} <= {*change.checks.split(" ")}, name


@pytest.mark.parametrize("seed", range(20 if long_run() else 1))
def test_the_plain_kernels_pass(seed):
    """On the GPU too, where there is one."""
    report = fuzz_kernels(ROOT / "kernels/plain.py", seed=seed, examples=200 if long_run() else 12)
    assert report.kernels == list(PARAMETERS)
    assert str(report).startswith("PASS")


def test_a_failure_has_the_launch_the_line_and_a_script(mine, tmp_path, capfd):
    FAULTS["no first barrier"].written_to(tmp_path)
    assert main(["fuzz", "--kernels", "mine.py", "--only", MEAN, "--seed", "0"]) == 1
    text, script = capfd.readouterr().out.split("To reproduce it:")
    assert f"{MEAN} has a race" in text
    assert "Grid 1, block 2, tensors of shape (1, 1, 1) in float32." in text
    assert "mine.py:" in text
    assert "ParityError: fast_mean_kernel has a race" in python("-c", script).stderr
    mine(PLAIN)
    exec(script, {})


@pytest.mark.parametrize(
    ("line", "check", "detail"),
    [
        ("x[0, 0, 0] = biases[0] + 1 // (x.shape[0] - 1)", "error", "ZeroDivisionError"),
        ("while x.shape[0]: pass", "hang", "still running"),
        pytest.param("x[0, 0, 0] = nothing", "compile", "nothing", marks=pytest.mark.compiler),
        pytest.param("x[0, 0, 0] = biases[0.5]", "compile", "getitem", marks=pytest.mark.compiler),
    ],
)
def test_a_kernel_that_does_not_run(mine, line, check, detail):
    mine(add_bias("f = 0", line))
    finding = finding_in(timeout=0.2, device="cpu", shapes=[(1, 1)], dtypes=["float32"])
    assert (finding.check, finding.line.number, finding.line.source) == (check, 6, line)
    assert detail in finding.detail


@pytest.mark.compiler
def test_launch_bounds_that_a_simulator_is_not_shown(mine):
    mine(PLAIN.replace('"launch_bounds": MOST_THREADS', '"launch_bounds": 256'))
    assert finding_in(only=[MEAN]).check == "launch"


def test_a_slow_kernel_has_not_hung(mine):
    mine(add_bias("for _ in range(20000):", "    i = cuda.grid(1)", "x[0, 0, 0] += 0"))
    problem = KernelProblem("add_bias_kernel", (1, 1, 1), 1, 1024)
    task = fuzzer.Task("mine.py", "simulator", [], [], patience=0.1, problem=problem)
    (outcome,) = fuzzer._outcomes(task, 1)
    assert (outcome.finding, outcome.left_out) == (None, 1)


def test_a_process_that_dies_costs_one_kernel(mine, monkeypatch):
    mine(PLAIN.replace("    samples, positions = ", "    __import__('os')._exit(1)\n    _ = ", 1))
    task = fuzzer.Task("mine.py", "simulator", [MEAN, "add_bias_kernel"], ["float32"], examples=2)
    first, second = fuzzer._outcomes(task, 1)
    assert (first.finding.check, second.finding, second.judged) == ("crash", None, 2)


def test_a_fixed_launch(mine):
    mine(PER_ELEMENT)
    assert fuzz_kernels("mine.py", examples=20, seed=0).outcomes[-1].judged > 10
    with pytest.raises(ParityError):
        replay_kernel(KernelProblem("add_bias_kernel", (2, 1, 1), 1, 1, 8), "mine.py")


def test_our_device_functions_and_a_fixed_block(mine):
    body = "    return block_reduce(value, add, np.float64(0), cuda.blockDim.x)\n\n\n"
    body += "from nbnorm.kernels.device import add, block_reduce\n"
    mine(PLAIN.replace(TREE, f"{body}LAUNCHES = {{'{MEAN}': (None, 64)}}"))
    assert fuzz_kernels("mine.py", only=[MEAN], examples=20, seed=0).outcomes[-1].judged > 10


def test_a_misspelt_kernel_is_named(mine):
    mine(PER_ELEMENT + "@cuda.jit\ndef scale_bais_kernel(x, scales):\n    pass\n")
    lines = str(fuzz_kernels("mine.py", examples=1, seed=0)).splitlines()
    assert lines[0] == "PASS: no fault found in 1 kernel of mine.py, with seed 0."
    assert lines[2] == "  scale_bais_kernel: not tested, as it has none of the ten names"


def test_what_only_a_gpu_can_run_does_not_pass(mine):
    mine(add_bias("cuda.nanosleep(1)"))
    with pytest.raises(ValueError, match=r"(?s)INCOMPLETE.*since it uses cuda\.nanosleep"):
        fuzz_kernels("mine.py", device="cpu")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read mine.py: No such file"),
        ("def fast_mean(x): ...", "normalize_kernel(x, mean, variance, eps)"),
        ("def f(:", "SyntaxError"),
        ("\nimport missing", "mine.py:2: import missing"),
        ("def add_bias_kernel(x, biases): ...", "must be decorated with @cuda.jit"),
        (add_bias("pass").replace("x, biases", "biases, x"), "add_bias_kernel(x, biases)"),
        (add_bias("pass") + "LAUNCHES = {'add_bias_kernel': 8}", "must be (blocks, threads)"),
    ],
)
def test_a_file_that_cannot_be_used(mine, capfd, source, message):
    if source:
        mine(source)
    assert main(["fuzz", "--kernels", "mine.py"]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fuzz --kernels mine.py --norm group", "--norm does not go with --kernels"),
        ("fuzz --kernels mine.py --dtype float16", "take float32 and float64"),
        ("fuzz --kernels mine.py --only mean", "some of fast_mean_kernel"),
        ("fuzz --only fast_mean_kernel", "--only goes with --kernels"),
        ("check --kernels mine.py --backend cpu", "--backend does not go with --kernels"),
    ],
)
def test_flags_that_do_not_fit(capfd, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capfd.readouterr().err


def test_json_for_a_file_as_windows_saves_it(mine, capfd):
    mine(add_bias("print(0)"), encoding="utf-8-sig", newline="\r\n")
    assert main(["fuzz", "--kernels", "mine.py", "--json", "--device", "cpu"]) == 1
    document = json.loads(capfd.readouterr().out)
    assert (document["ok"], document["findings"][0]["check"]) == (False, "float64")


GUARD_BANDS = """
import numpy as np
from nbnorm.testing import KernelProblem
from nbnorm.testing.plain.places import Gpu
from nbnorm.testing.plain.source import KernelFile
Gpu.on_host = True
kernels = KernelFile({!r}).kernels
for name in "add_bias_kernel", "fast_variance_kernel":
    Gpu().judge(kernels[name], KernelProblem(name, (2, 3, 2), 2, 2))
    print(name)
"""


def test_the_gpus_judge_on_numbas_simulator(tmp_path):
    file = str(FAULTS["a write to an input"].written_to(tmp_path))
    done = python("-c", GUARD_BANDS.format(file), NUMBA_ENABLE_CUDASIM=1)
    assert done.stdout.split() == ["add_bias_kernel"]
    assert "of mean was written" in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a dropped tail", "a write past the output"])
def test_a_fault_on_the_gpu_alone(tmp_path, name):
    change = FAULTS[name]
    finding = finding_in(change.written_to(tmp_path), only=[change.kernel], device="cuda")
    assert (finding.place, finding.check) == ("cuda", change.checks)


@pytest.mark.gpu
def test_timing(tmp_path, capfd):
    file = str(FAULTS["a wrong divisor in one term"].written_to(tmp_path))
    assert main(["check", "--kernels", file, "--shape", "4,8,3,3", "--json"]) == 1
    *right, wrong = json.loads(capfd.readouterr().out)
    assert [list(row["microseconds"]) for row in right] == [["yours", "plain", "tuned"]] * 9
    assert (list(wrong["microseconds"]), wrong["fault"][:13]) == (
        ["plain", "tuned"],
        "gives a wrong",
    )


def test_timing_needs_a_gpu():
    done = python("-m", "nbnorm", "check", "--kernels", "mine.py", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "`nbnorm fuzz --kernels mine.py` judges them without one" in done.stderr


def test_the_table_of_times():
    row = Row(MEAN, (2, 3), "float32", 5.0, {"plain": 10.0, "tuned": 6.25}, "has a race")
    verdict, fault, _, heading, times, *_ = table([row]).splitlines()
    assert (verdict[:4], fault) == ("FAIL", f"{MEAN} has a race")
    assert heading.split() == ["float32", "2x3", "yours", "plain", "tuned"]
    assert " ".join(times.split()) == f"{MEAN} wrong 10.0 us (50%) 6.2 us (80%)"
