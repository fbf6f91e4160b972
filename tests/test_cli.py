import json
import pickle

import numpy as np
import pytest

from nbnorm.backends import CpuBackend
from nbnorm.cli import main
from nbnorm.kernels import cache
from nbnorm.kernels.cpu.variants import Variant as CpuVariant
from nbnorm.kernels.cpu.variants import all_variants as cpu_variants
from nbnorm.kernels.dtypes import FLOAT32, FLOAT64
from nbnorm.kernels.gpu.cubins import cubin
from nbnorm.kernels.gpu.variants import all_variants
from nbnorm.testing.cases import Case

from .support import python, varied


def check(capsys, *arguments):
    status = main(["check", "--json", *map(str, arguments)])
    return status, json.loads(capsys.readouterr().out)


def test_check_reports_every_back_end_or_why_it_is_missing(capsys):
    status, report = check(capsys, "--shape", "4,6,7,7", "--shape", "33x5", "--dtype", "bfloat16")
    assert (status, report["ok"]) == (0, True)
    present = {row["backend"] for row in report["results"]}
    assert present | set(report["missing"]) == {"cuda", "cudnn", "cpu", "steps"}
    assert len(report["results"]) == 4 * len(present)
    for row in report["results"]:
        assert (row["status"], row["dtype"]) == ("ok", "bfloat16")
        assert 0 < row["error"]["y"] < 0.1
        assert row["forward_us"] > 0
        assert (row["speedup_over_cudnn"] is not None) == ("cudnn" in present)


def test_check_without_cupy_says_how_to_get_it():
    script = "import sys; sys.modules['cupy'] = None; from nbnorm.cli import main; sys.exit(main())"
    done = python("-c", script, "check", "--shape", "4,3,5", "--layout", "NHWC")
    assert done.returncode == 0
    for expected in ("cuda is missing", "[cu12] or [cu13]", "[cu12-cudnn]", "4x3x5", "2 of 2 runs"):
        assert expected in done.stdout


def test_a_wrong_result_fails_the_check(capsys, monkeypatch):
    right = CpuBackend.forward

    def wrong(self, job):
        job.eps *= 100
        right(self, job)

    monkeypatch.setattr(CpuBackend, "forward", wrong)
    assert main(["check", "--shape", "4,3,5"]) == 1
    assert "wrong: cpu on 4x3x5 float32 NCHW: y, invstd" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (np.save, []),
        (np.savez_compressed, []),
        (lambda file, x: np.save(file, np.asfortranarray(x.astype(">f8"))), ["--dtype", "float16"]),
        (lambda file, x: np.save(file, np.moveaxis(x, 1, -1)), ["--channel-axis", "-1"]),
    ],
)
def test_check_takes_saved_activations(capsys, tmp_path, save, options):
    with (tmp_path / "x").open("wb") as file:
        save(file, varied((4, 3, 5, 6), "float16"))
    status, report = check(capsys, "--input", tmp_path / "x", *options)
    assert status == 0
    assert {(*row["shape"], row["dtype"]) for row in report["results"]} == {(4, 3, 5, 6, "float16")}


def test_nan_is_right_only_past_the_documented_range(capsys, tmp_path):
    x = varied((8, 2, 9))
    x[:, 0] *= 1e30
    np.save(tmp_path / "x.npy", x)
    assert check(capsys, "--input", tmp_path / "x.npy")[0] == 0
    bar = Case.around(x).bars()["invstd"]
    assert list(bar.shares(np.float32([np.nan, np.nan])).flat) == [0, np.inf]
    assert bar.shares(np.float32([0, 0])).min() > 1


def test_a_bad_thread_count_is_named():
    done = python("-m", "nbnorm", "check", NBNORM_NUM_THREADS="abc")
    assert done.returncode == 2
    assert done.stderr.startswith("nbnorm: NBNORM_NUM_THREADS must be a positive integer")


def truncated(file):
    np.save(file, np.ones((9, 9)))
    file.truncate(200)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (None, "cannot read"),
        (lambda file: None, "not a .npy or .npz file"),
        (lambda file: pickle.dump(np.ones((2, 2)), file), "not a .npy or .npz file"),
        (truncated, "truncated or damaged"),
        (lambda file: np.save(file, np.array([{}])), "pickled objects"),
        (lambda file: np.save(file, np.ones((2, 2), np.int32)), "got int32"),
        (lambda file: np.save(file, np.ones(4)), "two or more axes"),
        (lambda file: np.save(file, np.ones((1, 4))), "more than one value per channel"),
        (lambda file: np.savez(file, a=np.ones(2), b=np.ones(2)), "must hold one array"),
    ],
)
def test_check_names_what_is_wrong_with_a_file(capsys, tmp_path, write, cause):
    if write:
        with (tmp_path / "x.npy").open("wb") as file:
            write(file)
    assert main(["check", "--input", str(tmp_path / "x.npy")]) == 2
    assert cause in capsys.readouterr().err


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
        cache.write(cache.folder("sm_80") / f"{variant.name}.bin", b"stands for a cubin")
    command = ["-m", "nbnorm", "warm", "--arch", "sm_80", "--dtype", "float64", "--jobs", "2"]
    for compiled in (3, 0):
        done = python(*command, CUDA_VISIBLE_DEVICES="")
        assert done.stdout.startswith(f"{compiled} kernels compiled"), done.stderr
    assert all(cubin(variant, 80).startswith(b"\x7fELF") for variant in variants[:3])


def test_warm_names_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = python("-m", "nbnorm", "warm", "--arch", "cpu", NBNORM_CACHE_DIR=tmp_path / "file" / "x")
    assert done.returncode == 2
    assert "cannot write to the kernel cache" in done.stderr


def test_warm_lists_the_cpu_kernels_that_calls_use(monkeypatch):
    from nbnorm.kernels.cpu import passes

    used, compiled = set(), passes.compiled

    def recorded(kernel, dtype, *rest):
        used.add(CpuVariant(kernel, dtype.name, *rest))
        return compiled(kernel, dtype, *rest)

    monkeypatch.setattr(passes, "compiled", recorded)
    for options in ({}, {"activation": "mish"}, {"activation": "relu", "residual": True}):
        Case.around(varied((4, 3)), **options).run("cpu", True)
    assert len(used) == 12
    assert used <= set(cpu_variants([FLOAT32]))
