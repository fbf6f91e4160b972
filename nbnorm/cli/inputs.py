"""Reads a user's saved activations."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UsageError

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK"


def load_activations(path: Path) -> Any:
    """A float array of rank 2 or more from a .npy file, or a .npz file that holds one array."""
    x = _read(path)
    if x.dtype.kind != "f" or x.dtype.itemsize > 8:
        hint = "; NumPy cannot save bfloat16, so save float32" if x.dtype.str == "|V2" else ""
        raise UsageError(f"{path} must hold float16, float32 or float64, got {x.dtype}{hint}")
    if x.ndim < 2 or x.size == 0:
        raise UsageError(f"{path} must hold values along two or more axes, got shape {x.shape}")
    return x.astype(x.dtype.newbyteorder("="), copy=False)


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if not file.read(len(NPY_MAGIC)).startswith((NPY_MAGIC, ZIP_MAGIC)):
                raise UsageError(f"{path} is not a .npy or .npz file; write it with numpy.save")
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return stored
            if len(stored.files) != 1 or not isinstance(
                only := stored[stored.files[0]], np.ndarray
            ):
                raise UsageError(f"{path} must hold one array, got {stored.files}")
            return only
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        pickled = "allow_pickle" in str(error)
        cause = (
            "holds pickled objects, not floats" if pickled else f"is truncated or damaged ({error})"
        )
        raise UsageError(f"{path} {cause}") from error
