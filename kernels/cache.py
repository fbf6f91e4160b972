"""Compiled code on disk. It only ever saves time: what cannot be read or written is compiled."""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_root() -> Path:
    if chosen := os.environ.get("NBNORM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nbnorm")


@cache
def source_digest() -> str:
    """Changes with any source file of this package, and not with where the package lies."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def folder(target: str) -> Path:
    return cache_root() / source_digest() / target


def read(path: Path) -> bytes | None:
    """None if the entry is absent, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def write(path: Path, content: bytes) -> None:
    """Others see the old entry or the whole new one. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private, path.name)
        draft.write_bytes(_checksum(path, content) + content)
        draft.replace(path)


def keep(path: Path, content: bytes) -> None:
    """`write`, for a caller who can go on without the cache."""
    try:
        write(path, content)
    except OSError as error:
        warnings.warn(
            f"nbnorm cannot write to its kernel cache, {cache_root()} ({error.strerror}), so "
            "each process compiles again; set NBNORM_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
