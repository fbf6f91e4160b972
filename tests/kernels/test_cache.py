"""The disk cache of compiled kernels."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from nbnorm.kernels.gpu.codegen import cubins
from nbnorm.kernels.jit import cache, toolchain

from ..support import ROOT, combinations, long_run, python

GPU_KERNEL = """
import hashlib, sys
from kernels.gpu.codegen.cubins import cubin
from kernels.gpu.codegen.variants import CLEAR_PARTIALS
print(cubin(CLEAR_PARTIALS, 90)[:4], "numba" in sys.modules)
"""
CPU_KERNEL = """
import numpy as np
from kernels.formulas.batch_norm import count_batch
from kernels.cpu.codegen.compiler import compiled
from kernels.cpu.codegen.variants import finalizer_variant
from kernels.dtypes import FLOAT32
from numba.core import event
count, scratch = np.array(41), np.empty(4, np.float32)
with event.install_recorder("numba:compile") as compilations:
    kernel = compiled(finalizer_variant(count_batch, FLOAT32))
kernel.entry_point(0, 1, scratch.ctypes.data, count.ctypes.data)
print(count, bool(compilations.buffer))
"""


TARGETS = {"cpu": (), "gpu": pytest.mark.compiler}


def on_the_targets(values):
    return [pytest.param(*pair, marks=TARGETS[pair[0]]) for pair in combinations(TARGETS, values)]


EACH_TARGET = [pytest.param(name, marks=marks) for name, marks in TARGETS.items()]
# For what `cache.read` and `cache.keep` do for both.
either_target = pytest.mark.parametrize(
    "compiles", EACH_TARGET if long_run() else ["cpu"], indirect=True
)


@pytest.fixture(params=EACH_TARGET)
def compiles(request):
    """Whether a new process that needs one kernel had to compile it."""

    def run(folder, cwd=ROOT, warning="", first="", **environment):
        script, right = (
            (CPU_KERNEL, "42") if request.param == "cpu" else (GPU_KERNEL, r"b'\x7fELF'")
        )
        done = python("-c", first + script, cwd=cwd, NBNORM_CACHE_DIR=folder, **environment)
        assert done.stdout.split()[:1] == [right], done.stderr
        assert warning in done.stderr
        assert "registers" not in done.stderr
        return done.stdout.split()[1] == "True"

    return run


def test_it_is_shared_movable_and_keyed_on_all_the_source(compiles, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(compiles, [tmp_path / "cache"] * 3)))
    moved = shutil.move(tmp_path / "cache", tmp_path / "moved")
    assert len([path for path in moved.rglob("*") if path.is_file()]) == 1

    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    assert not compiles(moved, cwd=tmp_path)
    with (tmp_path / "kernels" / "formulas/moments.py").open("a") as helper:
        helper.write("# changed\n")
    assert compiles(moved, cwd=tmp_path)


@pytest.mark.parametrize(
    ("script", "target"),
    [
        pytest.param("import nbnorm, numpy; nbnorm.batch_norm(numpy.eye(2))", "cpu", id="cpu"),
        pytest.param(GPU_KERNEL, "sm_90", id="gpu", marks=pytest.mark.compiler),
    ],
)
def test_a_process_that_compiles_says_so_once(script, target, tmp_path):
    for times in (1, 0):
        done = python("-c", script, NBNORM_CACHE_DIR=tmp_path)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count(f"`nbnorm warm --arch {target}`") == times


@either_target
def test_a_damaged_entry_is_replaced(compiles, tmp_path):
    compiles(tmp_path)
    (entry,) = tmp_path.rglob("*.bin")
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    assert compiles(tmp_path)
    assert not compiles(tmp_path)


def test_an_unwritable_cache_warns_and_goes_on(compiles, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert compiles(tmp_path / "file" / "cache", warning="set NBNORM_CACHE_DIR to a writable")


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("NBNORM_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder("cpu", "a toolchain") / "kernel.bin"


def test_nobody_else_can_write_to_it_whatever_the_umask(entry):
    umask = os.umask(0)
    try:
        cache.write(entry, b"code")
    finally:
        os.umask(umask)
    modes = [path.stat().st_mode & 0o777 for path in (entry, *entry.parents[:3])]
    assert modes == [0o644, 0o755, 0o755, 0o700]


def test_a_strangers_entry_is_a_miss(entry, monkeypatch):
    cache.write(entry, b"code")
    assert cache.read(entry) == b"code"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda _: SimpleNamespace(st_uid=os.geteuid() + 1))
        assert cache.read(entry) is None


@pytest.mark.parametrize("length", [0, 5, 32, 35])
def test_a_truncated_entry_is_a_miss(entry, length):
    cache.write(entry, b"code")
    assert cache.read(entry) == b"code"
    entry.write_bytes(entry.read_bytes()[:length])
    assert cache.read(entry) is None


@pytest.mark.parametrize(
    ("compiles", "setting"),
    on_the_targets(["NUMBA_CPU_NAME=generic", "NUMBA_OPT=0"]),
    indirect=["compiles"],
)
def test_code_made_under_a_setting_is_served_only_under_it(compiles, tmp_path, setting):
    environment = dict([setting.split("=")])
    assert compiles(tmp_path, **environment)
    assert compiles(tmp_path)
    assert not compiles(tmp_path, **environment)


@pytest.mark.parametrize(
    ("compiles", "first"),
    on_the_targets(
        [
            "import numba; numba.config.LOOP_VECTORIZE = 0",
            "import os; os.environ['NUMBA_OPT'] = '0'; import numba; del os.environ['NUMBA_OPT']",
            "import numba; numba.__version__ += '.1'",
        ],
    ),
    indirect=["compiles"],
)
def test_code_made_by_an_altered_compiler_is_not_served(compiles, tmp_path, first):
    compiles(tmp_path, first=first)
    assert len(list(tmp_path.rglob("*.bin"))) == 1
    assert compiles(tmp_path)


def test_a_code_generator_that_was_set_up_under_another_level_is_not_served(tmp_path):
    first = (
        "import os; os.environ['NUMBA_OPT'] = '0'; import numba; numba.njit(lambda: 1)()\n"
        "del os.environ['NUMBA_OPT']; numba.njit(lambda: 2)()"
    )
    for script in (first + CPU_KERNEL, CPU_KERNEL):
        assert python("-c", script, NBNORM_CACHE_DIR=tmp_path).stdout.split() == ["42", "True"]


def test_what_does_not_change_the_code_shares_it(compiles, tmp_path):
    compiles(tmp_path, first="import numba.core.registry", NUMBA_NUM_THREADS=3)
    assert not compiles(tmp_path, NUMBA_CACHE_DIR=tmp_path, NBNORM_NUM_THREADS=2)


@pytest.mark.compiler
@pytest.mark.parametrize("library", ["nvvm", "nvJitLink"])
def test_cubins_go_by_the_content_of_cudas_libraries(monkeypatch, tmp_path, library):
    from cuda import pathfinder

    load = pathfinder.load_nvidia_dynamic_lib

    def folder_with(name, content):
        (tmp_path / name).write_bytes(content)
        found = SimpleNamespace(abs_path=tmp_path / name)
        monkeypatch.setattr(
            pathfinder, "load_nvidia_dynamic_lib", lambda n: found if n == library else load(n)
        )
        return cubins.folder(90)

    monkeypatch.setattr(toolchain, "_library", toolchain._library.__wrapped__)
    assert folder_with("a", b"12.9") == folder_with("b", b"12.9") != folder_with("a", b"13.0")


@either_target
def test_sources_edited_after_the_import_neither_fill_nor_read_the_cache(compiles, tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    edit = "import kernels; print('# edited', file=open('kernels/passes.py', 'a'), flush=True)"
    options = {"folder": tmp_path / "cache", "cwd": tmp_path}
    assert compiles(**options, first=edit, warning="source files have changed")
    assert not list(tmp_path.rglob("*.bin"))
    assert compiles(**options)
    assert compiles(**options, first=edit)
