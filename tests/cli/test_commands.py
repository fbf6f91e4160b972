import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import CpuBackend
from nbnorm.cli import main
from nbnorm.cli.check.command import _rows
from nbnorm.cli.check.inputs import load_activations
from nbnorm.cli.terminal import UsageError
from nbnorm.kernels.cpu.codegen.variants import all_variants as cpu_variants
from nbnorm.kernels.dtypes import FLOAT32, FLOAT64
from nbnorm.kernels.gpu.codegen.cubins import cubin, folder
from nbnorm.kernels.gpu.codegen.variants import all_variants
from nbnorm.kernels.jit import cache
from nbnorm.testing.oracle.cases import Case

from ..support import ROOT, combinations, python, varied


def check(capsys, *arguments):
    status = main(["check", "--json", *map(str, arguments)])
    return status, json.loads(capsys.readouterr().out)


def test_check_reports_every_back_end_or_why_it_is_missing(capsys):
    status, report = check(capsys, "--shape", "4,6,7,7", "--shape", "33x5", "--dtype", "bfloat16")
    assert (status, report["ok"]) == (0, True)
    present = {row["backend"] for row in report["results"]}
    assert present | set(report["missing"]) == {"cuda", "cudnn", "cpu", "plain", "steps"}
    assert len(report["results"]) == 4 * len(present)
    for row in report["results"]:
        assert (row["status"], row["dtype"]) == ("ok", "bfloat16")
        assert 0 < row["error"]["y"] < 0.1
        assert row["forward_us"] > 0
        assert (row["speedup_over_cudnn"] is not None) == ("cudnn" in present)


def test_cudnn_is_judged_in_its_fastest_mode_for_each_direction(monkeypatch):
    times, ran = {"spatial": (5, 9), "persistent": (6, 4), "graph": (3, 7)}, []
    case = Case.around(varied((4, 8, 3)))
    right = case.run("cpu", True)

    def microseconds(_, backend):
        if backend.mode not in times:
            raise nbnorm.BackendError("not this one")
        return times[backend.mode]

    def run(_, forward, _on_host, backward):
        ran.append((forward.mode, backward.mode))
        return right

    monkeypatch.setattr("nbnorm.cli.check.command.microseconds", microseconds)
    monkeypatch.setattr(Case, "run", run)
    [row] = _rows(case, ["nchw"], [nbnorm.cudnn.Backend()])
    assert (row.status, row.forward_us, row.backward_us) == ("ok", 3, 4)
    assert ran == [tuple(row.modes.values())] == [("graph", "persistent")]
    times.clear()
    [row] = _rows(case, ["nchw"], [nbnorm.cudnn.Backend()])
    assert (row.status, row.reason) == ("refused", "not this one")


def test_check_without_cupy_says_how_to_get_it():
    script = "import sys; sys.modules['cupy'] = None; from nbnorm.cli import main; sys.exit(main())"
    done = python("-c", script, "check", "--shape", "4,3,5", "--layout", "NHWC", "-v")
    assert done.returncode == 0
    for expected in ("cuda is missing", "[cu12] or [cu13]", "[cu12-cudnn]", "4x3x5", "2 of 2 runs"):
        assert expected in done.stdout


def test_a_wrong_result_fails_the_check(capsys, monkeypatch, no_plans):
    right = CpuBackend.forward

    def wrong(self, plan, job):
        right(self, plan, job._replace(eps=100 * job.eps))

    monkeypatch.setattr(CpuBackend, "forward", wrong)
    assert main(["check", "--shape", "4,3,5"]) == 1
    assert "wrong: cpu on 4x3x5 float32 NCHW: y, invstd" in capsys.readouterr().out


SAVERS = [np.save, np.savez, np.savez_compressed]


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    ("stored", "options", "dtype"),
    [
        (lambda x: x, [], "float16"),
        (lambda x: x.astype(">f4"), [], "float32"),
        (lambda x: np.asfortranarray(x, "f8"), [], "float64"),
        (lambda x: np.asfortranarray(x, ">f8"), ["--dtype", "float16"], "float16"),
        (lambda x: np.moveaxis(x, 1, -1), ["--channel-axis", "-1"], "float16"),
    ],
    ids=["plain", "big-endian", "fortran float64", "narrowed", "channels-last"],
)
def test_check_takes_saved_activations(capsys, monkeypatch, tmp_path, save, stored, options, dtype):
    x, checked, around = varied((4, 3, 5, 6), "float16"), [], Case.around
    monkeypatch.setattr(Case, "around", lambda given, **_: checked.append(given) or around(given))
    with (tmp_path / "x").open("wb") as file:
        save(file, stored(x))
    status, report = check(capsys, "--input", tmp_path / "x", *options)
    assert status == 0
    assert {(*row["shape"], row["dtype"]) for row in report["results"]} == {(4, 3, 5, 6, dtype)}
    assert np.array_equal(checked, [x])


def test_nan_is_right_only_past_the_documented_range(capsys, tmp_path):
    x = varied((8, 2, 9))
    x[:, 0] *= 1e30
    np.save(tmp_path / "x.npy", x)
    assert check(capsys, "--input", tmp_path / "x.npy")[0] == 0
    bound = Case.around(x).bars()["invstd"]
    assert list(bound.shares(np.float32([np.nan, np.nan])).flat) == [0, np.inf]
    assert bound.shares(np.float32([0, 0])).min() > 1


def test_a_bad_thread_count_is_named():
    done = python("-m", "nbnorm", "check", NBNORM_NUM_THREADS="abc")
    assert done.returncode == 2
    assert done.stderr.startswith("nbnorm: NBNORM_NUM_THREADS must be a positive integer")


def complaint(capsys, tmp_path, write):
    with (tmp_path / "x").open("wb") as file:
        write(file)
    assert main(["check", "--input", str(tmp_path / "x")]) == 2
    return capsys.readouterr().err.replace(str(tmp_path), "")


def only_a_huge_header(file):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**20)}
    np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: None, "is empty"),
        (lambda file: file.write(b"1,2,3"), "is not a .npy or .npz file"),
        (lambda file: pickle.dump(np.ones((2, 2)), file), "is pickled"),
        (only_a_huge_header, "is truncated"),
        (lambda file: np.savez(file, a=np.ones(2), b=np.ones(2)), "one array, got ['a', 'b']"),
        (np.savez, "must hold one array"),
    ],
)
def test_check_names_what_is_wrong_with_a_file(capsys, tmp_path, write, cause):
    assert cause in complaint(capsys, tmp_path, write)


@pytest.mark.parametrize("descr", ["()", "('<f4',)", "[[]]", "{}", "[(1,)]", "None"])
@pytest.mark.parametrize("zipped", [False, True])
def test_any_damage_to_a_header_is_named(capsys, tmp_path, descr, zipped):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': (2, 2)}}".encode()
    content = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(16)

    def as_npz(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("x.npy", content)

    write = as_npz if zipped else lambda file: file.write(content)
    assert re.search("is truncated or damaged|must hold float", complaint(capsys, tmp_path, write))


@pytest.mark.parametrize(("dtype", "largest"), [("float16", 7e4), ("bfloat16", -1e39)])
def test_check_refuses_an_input_that_its_cast_would_make_infinite(capsys, tmp_path, dtype, largest):
    np.save(path := tmp_path / "x.npy", np.array([[1, np.inf], [2, largest]]))
    assert main(["check", "--input", str(path), "--dtype", "float64", "--dtype", dtype]) == 2
    assert f"which overflow {dtype}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("norm", "spoiled", "status"),
    [
        ("batch", np.s_[0, :, 0], 2),
        ("batch", np.s_[:, 0, 0], 0),
        ("instance", np.s_[0, :, 0], 0),
        ("instance", np.s_[:, :, 0], 2),
    ],
)
def test_check_refuses_an_input_with_no_finite_result(capsys, tmp_path, norm, spoiled, status):
    x = varied((4, 2, 9))
    x[spoiled] = np.nan
    np.save(path := tmp_path / "x.npy", x)
    assert main(["check", "--input", str(path), "--norm", norm, "--backend", "cpu"]) == status
    assert ("no result is finite" in capsys.readouterr().err) == (status == 2)


def test_check_names_a_missing_file_and_one_of_torchs(capsys, tmp_path, torch):
    assert main(["check", "--input", str(tmp_path / "absent")]) == 2
    assert "cannot read" in capsys.readouterr().err
    assert "torch.save" in complaint(capsys, tmp_path, lambda file: torch.save(torch.ones(2), file))


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}]), "pickled objects"),
        (np.ones((2, 2), ">i4"), "got int32"),
        (np.ones((2, 2), np.uint8), "got uint8"),
        (np.ones((2, 2), complex), "got complex128"),
        (np.ones((2, 2), "bfloat16"), "cannot save bfloat16"),
        (np.ones(4), "two or more axes"),
        (np.ones((0, 4)), "two or more axes"),
        (np.ones((1, 4)), "more than one value per channel"),
    ],
)
def test_check_names_what_is_wrong_with_an_array(capsys, tmp_path, save, array, cause):
    assert cause in complaint(capsys, tmp_path, lambda file: save(file, array))


@pytest.mark.parametrize("save", SAVERS)
def test_a_file_cut_or_spoilt_at_any_byte_gives_no_traceback(tmp_path, save):
    path, refused = tmp_path / "x", 0
    with path.open("wb") as file:
        save(file, varied((4, 3)))
    whole = path.read_bytes()
    for at in range(2, len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(UsageError, match="is truncated"):
            load_activations(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            load_activations(path)
        except UsageError:
            refused += 1
    assert refused > 100  # the header alone is longer


@pytest.mark.parametrize(
    "arguments",
    [
        "check --shape 4",
        "check --shape 99999,99999,99999,9999999",
        "check --shape 4,0,2",
        "check --layout hwcn",
        "warm --arch sm_50",
    ],
)
def test_bad_flags(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"argument {arguments.split()[1]}" in capsys.readouterr().err


def test_info(tmp_path):
    done = python("-m", "nbnorm", "info", NBNORM_CACHE_DIR=tmp_path)
    for expected in (np.__version__, "CPU", "cuda back end", str(tmp_path)):
        assert expected in done.stdout


@pytest.mark.compiler
def test_warm_compiles_what_the_cache_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("NBNORM_CACHE_DIR", str(tmp_path))
    variants = all_variants([FLOAT64])
    for variant in variants[3:]:  # compiling them all would take minutes
        cache.write(folder(80) / f"{variant.name}.bin", b"stands for a cubin")
    command = ["-m", "nbnorm", "warm", "--arch", "sm_80", "--dtype", "float64", "--jobs", "2"]
    for compiled in (3, 0):
        done = python(*command, CUDA_VISIBLE_DEVICES="")
        assert done.stdout.startswith(f"{compiled} kernels compiled"), done.stderr
        assert "nbnorm warm" not in done.stderr
    assert all(cubin(variant, 80).startswith(b"\x7fELF") for variant in variants[:3])


def test_warm_names_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = python("-m", "nbnorm", "warm", "--arch", "cpu", NBNORM_CACHE_DIR=tmp_path / "file" / "x")
    assert done.returncode == 2
    assert "cannot write to the kernel cache" in done.stderr


def test_warm_lists_the_cpu_kernels_that_calls_use(monkeypatch, no_plans):
    from nbnorm.kernels.cpu import passes

    used, compiled = set(), passes.compiled

    def recorded(variant):
        used.add(variant)
        return compiled(variant)

    monkeypatch.setattr(passes, "compiled", recorded)
    for options in ({}, {"activation": "mish"}, {"activation": "relu", "residual": True}):
        Case.around(varied((4, 3)), **options).run("cpu", True)
    assert len(used) == 12
    assert used <= set(cpu_variants([FLOAT32]))


def run_in_a_shell(command, redirection, **options):
    line = f"exec {shlex.quote(sys.executable)} -m nbnorm {command} {redirection}"
    return subprocess.run(
        line, shell=True, cwd=ROOT, stderr=subprocess.PIPE, text=True, timeout=300, **options
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
@pytest.mark.parametrize(
    ("redirection", "command"),
    combinations(
        [">/dev/full", ">&-", ""],
        [
            "--help",
            "info",
            "check --shape 4,4",
            "check --shape 4,4 --json",
            "fuzz tests.support.candidates:fixed_eps --examples 1 --max-size 8 --seed 0",
        ],
    ),
)
def test_output_that_cannot_be_written(command, redirection):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken_pipe:
        done = run_in_a_shell(command, redirection, stdout=broken_pipe)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("nbnorm: cannot write to standard output")
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
@pytest.mark.parametrize("command", ["check --shape 4,4", "check --shape 1,4", "check --shape 4"])
def test_errors_that_cannot_be_written_either(command):
    assert run_in_a_shell(command, ">/dev/full 2>&1").returncode == 2
