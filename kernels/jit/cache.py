"""Compiled code on disk. It only ever saves time: what cannot be read or written is compiled.

Whoever can write an entry can run code in the process that reads it, so the cache is private.
"""

import fnmatch
import functools
import hashlib
import logging
import os
import tempfile
import warnings
from pathlib import Path

CHECKSUM_BYTES = hashlib.sha256().digest_size
PACKAGE = Path(__file__).parents[1]  # all of kernels/


class CacheWarning(RuntimeWarning):
    """A kernel was compiled, and could not be kept."""


def cache_root() -> Path:
    if chosen := os.environ.get("NBNORM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nbnorm")


def folder(target: str, toolchain: object) -> Path:
    """`toolchain` is all that decides the code, beside the source and the target."""
    digest = hashlib.sha256(repr(toolchain).encode()).hexdigest()[:16]
    return cache_root() / _SOURCE_DIGEST / f"{target}_{digest}"


def read(path: Path) -> bytes | None:
    """None if the entry is absent, unreadable or damaged, or a stranger has written it."""
    if not _sources_are_as_imported():
        return None
    try:
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno()).st_uid):
                return None
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(path, content) else None


def write(path: Path, content: bytes) -> None:
    """Others see the old entry or the whole new one. Raises OSError."""
    cache_root().mkdir(0o700, parents=True, exist_ok=True)
    # In a root that the user has made to be shared, others may read but not write.
    for made in path.parent.parent, path.parent:
        made.mkdir(0o755, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private, path.name)
        draft.touch(0o644)
        draft.write_bytes(_checksum(path, content) + content)
        draft.replace(path)


def keep(path: Path, content: bytes) -> None:
    """`write`, for a caller who can go on without the cache."""
    if not _sources_are_as_imported():
        _warn("its source files have changed since it was imported, or cannot be read")
        return
    try:
        write(path, content)
    except OSError as error:
        _warn(f"{error.strerror}; set NBNORM_CACHE_DIR to a writable folder")


@functools.cache
def announce_compilation(target: str) -> None:
    """Once in a process. It is logged, since a filter can turn a warning into an error."""
    logging.getLogger("nbnorm").warning(
        "nbnorm is compiling kernels on their first use, a few seconds each, and keeps them in %s. "
        "`nbnorm warm --arch %s` compiles them all ahead of time.",
        cache_root(),
        target,
    )


def _warn(reason: str) -> None:
    message = f"cannot write to the kernel cache of nbnorm, {cache_root()}: {reason}"
    warnings.warn(message, CacheWarning, stacklevel=1)


def _is_trusted(owner: int) -> bool:
    return owner in (os.geteuid(), 0) or owner == cache_root().stat().st_uid


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _stamps() -> dict[str, tuple[int, int]]:
    """By path within the package. Pathlib's search would add milliseconds to a first call."""
    found = {}
    for parent, folders, names in os.walk(PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in fnmatch.filter(names, "[!.]*.py"):
            status = os.stat(path := os.path.join(parent, name))
            found[path[len(str(PACKAGE)) + 1 :]] = status.st_mtime_ns, status.st_size
    return found


def _source_digest() -> str:
    """Changes with any source file of this package, and not with where the package lies."""
    digest = hashlib.sha256()
    for path in sorted(_STAMPS):
        with open(os.path.join(PACKAGE, path), "rb") as source:
            digest.update(path.replace(os.sep, "/").encode() + b"\0" + source.read())
    return digest.hexdigest()[:16]


def _sources_are_as_imported() -> bool:
    """Some modules are imported on first use, so after an edit a process may hold both versions."""
    try:
        return bool(_STAMPS) and _stamps() == _STAMPS
    except OSError:
        return False


# Taken before the package imports any kernel source.
_STAMPS = _stamps()
_SOURCE_DIGEST = _source_digest()
