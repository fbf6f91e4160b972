"""Reads a user's saved activations."""

import zipfile
from math import prod
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from ...kernels.dtypes import FLOATS
from ..terminal import UsageError

NPY_MAGIC, ZIP_MAGIC, PICKLE_MAGIC = b"\x93NUMPY", b"PK", b"\x80"


def load_activations(path: Path) -> Any:
    """A float array of rank 2 or more from a .npy file, or a .npz file that holds one array."""
    try:
        with path.open("rb") as file:
            start = file.read(len(NPY_MAGIC))
            file.seek(0)
            if start.startswith(ZIP_MAGIC):
                return _read_npz(path, file)
            if start and NPY_MAGIC.startswith(start):
                return _read_npy(path, file, path.stat().st_size)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # a header is parsed as Python, and so can fail in any way
        raise UsageError(f"{path} is truncated or damaged ({error})") from error
    what = "empty, " if not start else "pickled, " if start.startswith(PICKLE_MAGIC) else ""
    raise UsageError(f"{path} is {what}not a .npy or .npz file; write it with numpy.save")


def refuse_overflow(path: Path, x: Any, dtype: str) -> None:
    """A cast to this dtype must leave x's finite values finite, or little would be checked."""
    largest = np.abs(x).max(initial=0, where=np.isfinite(x))
    with np.errstate(over="ignore"):
        fits = np.isfinite(largest.astype(FLOATS[dtype].numpy))
    if not fits:
        limit = float(ml_dtypes.finfo(FLOATS[dtype].numpy).max)
        raise UsageError(
            f"{path} holds values of up to {largest:.3g}, which overflow {dtype}, whose largest is "
            f"{limit:.5g}; choose a wider --dtype"
        )


def refuse_nothing_to_judge(path: Path, x: Any, num_groups: int | None) -> None:
    """A NaN or an infinity makes all that shares its mean NaN, and any back end would pass that."""
    finite = np.isfinite(x)
    if num_groups is None:
        kind, usable = "channel", finite.all(axis=(0, *range(2, x.ndim)))
    else:
        kind, usable = "group of every sample", finite.reshape(len(x) * num_groups, -1).all(axis=1)
    if not usable.any():
        raise UsageError(f"{path} has a NaN or an infinity in every {kind}, so no result is finite")


def _read_npz(path: Path, file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if any(name.endswith(".pkl") for name in names):
            raise UsageError(f"{path} is pickled, as by torch.save; write it with numpy.save")
        if len(names) != 1:
            raise UsageError(f"{path} must hold one array, got {names}")
        (member,) = archive.infolist()
        with archive.open(member) as stored:
            return _read_npy(path, stored, member.file_size)


def _read_npy(path: Path, file: IO[bytes], nbytes: int) -> Any:
    """The header is judged first, so that a bad file costs neither memory nor time."""
    oldest = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if oldest else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise UsageError(f"{path} holds pickled objects, not floats")
    if dtype.kind != "f" or dtype.itemsize > 8:
        hint = "; NumPy cannot save bfloat16, so save float32" if dtype.str == "|V2" else ""
        got = dtype.newbyteorder("=")
        raise UsageError(f"{path} must hold float16, float32 or float64, got {got}{hint}")
    if len(shape) < 2 or min(shape) < 1:
        raise UsageError(f"{path} must hold values along two or more axes, got shape {shape}")
    needed, found = prod(shape) * dtype.itemsize, nbytes - file.tell()
    if found < needed:
        raise EOFError(f"shape {shape} needs {needed} bytes, and it has {found}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
