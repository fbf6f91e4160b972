"""The disk cache of compiled kernels."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbnorm.kernels import cache

from .support import ROOT, python

GPU_KERNEL = """
import hashlib, sys
from kernels.gpu.cubins import cubin
from kernels.gpu.variants import all_variants
print(cubin(all_variants()[-1], 90)[:4], "numba" in sys.modules)
"""
CPU_KERNEL = """
import numpy as np
from kernels.cpu.compiler import compiled
from kernels.dtypes import FLOAT32
from numba.core import event
count, scratch = np.array(41), np.empty(4, np.float32)
with event.install_recorder("numba:compile") as compilations:
    kernel = compiled("per_channel.each_channel", FLOAT32, "count_batch")
kernel.entry_point(0, 1, scratch.ctypes.data, count.ctypes.data)
print(count, bool(compilations.buffer))
"""


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.compiler)])
def compiles(request):
    """Whether a new process that needs one kernel had to compile it."""

    def run(folder, cwd=ROOT, warning=""):
        script, right = (
            (CPU_KERNEL, "42") if request.param == "cpu" else (GPU_KERNEL, r"b'\x7fELF'")
        )
        done = python("-c", script, cwd=cwd, NBNORM_CACHE_DIR=folder)
        assert done.stdout.split()[:1] == [right], done.stderr
        assert warning in done.stderr
        return done.stdout.split()[1] == "True"

    return run


def test_it_is_shared_movable_and_keyed_on_all_the_source(compiles, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(compiles, [tmp_path / "cache"] * 3)))
    moved = shutil.move(tmp_path / "cache", tmp_path / "moved")
    assert len([path for path in moved.rglob("*") if path.is_file()]) == 1

    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    assert not compiles(moved, cwd=tmp_path)
    with (tmp_path / "kernels" / "formulas.py").open("a") as helper:
        helper.write("# changed\n")
    assert compiles(moved, cwd=tmp_path)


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


@pytest.mark.parametrize("length", [0, 5, 32, 35])
def test_a_truncated_entry_is_a_miss(tmp_path, length):
    entry = tmp_path / "kernel.bin"
    cache.write(entry, b"code")
    assert cache.read(entry) == b"code"
    entry.write_bytes(entry.read_bytes()[:length])
    assert cache.read(entry) is None
